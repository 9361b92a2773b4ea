"""Send a run's config, metrics and result to Lightning loggers, such as MLflow's."""
