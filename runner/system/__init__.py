"""Atomic writes, locks, signals, clocks, and the watch on files."""
