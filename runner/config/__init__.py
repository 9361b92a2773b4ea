"""Composing, checking and fingerprinting the config. Nothing here imports Lightning."""
