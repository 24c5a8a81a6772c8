"""The built-in ports and their adapters, the starters, the mutants, and the code to build them."""
