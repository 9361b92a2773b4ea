_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: shrink-runner
# Null takes the run directory's name.
run_name: null
# Null takes MLFLOW_TRACKING_URI, or else the local store <output_root>/mlflow.db.
tracking_uri: null
artifact_location: null
tags: null
