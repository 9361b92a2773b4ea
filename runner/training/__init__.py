"""Everything that drives a Lightning Trainer."""
