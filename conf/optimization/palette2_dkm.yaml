# Four values for each tensor, fine-tuned by differentiable k-means.
global_config:
  palettize: {bits: 2, channel_scale: true, algorithm: dkm}
finetune: {epochs: 2}
