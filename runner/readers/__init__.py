"""Readers of files that users write or download."""
