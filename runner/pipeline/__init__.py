"""The tasks, and the order of a run's stages. Start reading at `job.run_stages`."""
