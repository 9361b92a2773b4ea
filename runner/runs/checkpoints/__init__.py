"""Checkpoint files, the choice of where a run starts, and which checkpoints are kept."""
