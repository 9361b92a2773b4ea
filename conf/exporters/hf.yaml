hf:
  _target_: runner_plugins.exporters.hf.HfExporter
