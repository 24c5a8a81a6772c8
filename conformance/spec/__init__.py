"""The protocol as facts: rules, the oracle, golden values and the decoder. No I/O."""
