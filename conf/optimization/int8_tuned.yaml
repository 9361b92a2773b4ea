# 8-bit weights and inputs for transformers and other sensitive models. Each layer gets the
# smoothing, input ranges and width that keep the outputs closest for the time that they cost.
global_config:
  int8_tuned:
    divergence: 0.0005  # to aim for: the outputs' squared error, as a share of their variance
    max_cost: 0.05  # the share of the float model's time that may be spent to get there
