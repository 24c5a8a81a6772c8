"""The cases, in modules by subject. A case's id never depends on its module."""
