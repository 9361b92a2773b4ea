"""The steps of a run. Each can be repeated: it goes on from what the run directory holds."""
