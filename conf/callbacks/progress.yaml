progress:
  _target_: runner_plugins.callbacks.progress.TerminalBar
