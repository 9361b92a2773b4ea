gguf:
  _target_: runner_plugins.exporters.gguf.GgufExporter
  # What optimization=auto chooses from for this format: IQ4_NL, Q5_0 and Q8_0.
  candidates:
    - quantize: {bits: 4, group_size: 32, grid: iq4_nl, algorithm: gptq}
    - quantize: {bits: 5, group_size: 32, grid: signed, algorithm: gptq}
    - quantize: {bits: 8, group_size: 32, grid: signed}
