"""Atomic writes, locks and signals."""
