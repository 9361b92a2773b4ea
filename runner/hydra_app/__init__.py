"""Composing a config with Hydra: the search path, users' files and overrides."""
