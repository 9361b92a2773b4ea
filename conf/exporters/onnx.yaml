onnx:
  _target_: runner_plugins.exporters.onnx.OnnxExporter
