"""The protocol's definition: rules, the oracle, golden values and the decoder. It does no I/O."""
