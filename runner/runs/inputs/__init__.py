"""What a run really used, and whether that is still the same."""
