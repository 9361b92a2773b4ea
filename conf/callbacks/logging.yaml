logging:
  _target_: runner_plugins.callbacks.logging.LoggingCallback
  refresh_rate: 50
  epoch_based: true
