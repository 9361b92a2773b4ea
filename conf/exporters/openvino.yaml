openvino:
  _target_: runner_plugins.exporters.openvino.OpenVinoExporter
