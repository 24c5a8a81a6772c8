"""The soak: real ranks in random worlds, behind a relay that makes trouble."""
