_target_: runner.training.metrics_file.CsvLogger
# Null takes the run directory.
save_dir: null
