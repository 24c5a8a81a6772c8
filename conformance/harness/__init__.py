"""The harness runs ports: it talks to their adapters, and gives each case a world to run in."""
