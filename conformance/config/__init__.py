"""What a run is asked to do: options, the configuration file and the known failures."""
