# Binary weights and inputs in all but the first and last layer, trained so from the first step.
# Made for model=binary_cnn: after a ReLU every sign is +1.
global_config:
  binarize: {inputs: sign}
module_name_configs:
  conv1: null
  head: null
finetune: {from_start: true}
