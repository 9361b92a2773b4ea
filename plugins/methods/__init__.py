"""Pruners and codecs."""
