# Removes half of the channels and heads of each layer, and refits the next one. The weights stay
# float. With finetune.epochs, the float model teaches the slim one.
global_config:
  slim: {keep: 0.5}
finetune: {distillation: 0.5}
