executorch:
  _target_: runner_plugins.exporters.executorch.ExecuTorchExporter
