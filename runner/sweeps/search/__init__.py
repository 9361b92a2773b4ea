"""`optimization=auto`: finding the per-module recipe for a budget. `stage.py` has the steps."""
