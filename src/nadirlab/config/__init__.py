"""The frozen config schema, and its composition from a command line with Hydra."""
