"""The tasks, and the order of a run's stages. Start reading at `run.run_stages`."""
