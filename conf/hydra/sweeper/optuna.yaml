defaults:
  - sampler: tpe

_target_: hydra_plugins.shrink_runner.study.Study
# The sampler is made later, after the check that Optuna is installed.
_recursive_: false
# One or several of val_score, bytes and latency_ms. Each knows its direction.
objectives: [val_score]
# For configs from Hydra's own Optuna sweeper. It is only checked against the objectives.
direction: null
n_trials: 20
# Trials that are asked for at once, for a launcher that runs jobs side by side.
n_jobs: 1
params: null
# By default the study is named after its config, and stored in output_root/optuna.db.
study_name: null
storage: null
