# Searches for each layer's width and precision, by the speed of the first exporter's file.
# Rules under module_name_configs and module_type_configs stay as they are given.
max_drop: null  # in the score's units; with no budget at all, 1% of the float model's score
min_speedup: null  # over the float model; alone, it asks for the best score at that speed

candidates:
  speed:
    - slim: {}
    # With 7 bits, no sum saturates on x86 without VNNI, so the fastest kernels are safe.
    - quantize: {bits: 7, activation_bits: 8, activation_range: mse}
    - quantize: {bits: 7, activation_bits: 8, dynamic: true}

finetune:
  epochs: null  # null: 5 if the run trains the model and that takes about a second, else none
  distillation: 0.5
