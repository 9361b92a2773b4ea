version: 1
disable_existing_loggers: false
formatters:
  timed:
    format: "[%(asctime)s][%(name)s][%(levelname)s] %(message)s"
handlers:
  console:
    (): runner.console.ConsoleHandler
  file:
    class: logging.FileHandler
    formatter: timed
    encoding: utf-8
    filename: ${hydra.runtime.output_dir}/runner.log
root:
  level: INFO
  handlers: [console, file]
loggers:
  httpx: {level: WARNING}
  httpx2: {level: WARNING}
  onnx_ir: {level: WARNING}
  onnxscript: {level: WARNING}
  # ExecuTorch brings torchao. transformers then imports it, and it warns of kernels that no run uses.
  torchao: {level: ERROR}
  torch.utils._pytree: {level: ERROR}
