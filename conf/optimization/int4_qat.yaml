# Quantization-aware training: 4-bit weights with learned scales, and 8-bit inputs.
global_config:
  quantize:
    bits: 4
    range: mse
    learn_scale: true
    activation_bits: 8
    activation_range: moving_average
    milestones: {freeze_ranges: 0.8, freeze_batch_norm: 0.8}
finetune: {epochs: 2}
