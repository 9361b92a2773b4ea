"""Checkpoint files, the choice of where a run starts, and retention."""
