"""The parts of `optimization=auto`. `pipeline/stages/search.py` calls them in order."""
