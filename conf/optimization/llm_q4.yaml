# For causal language models, on grids that GGUF holds exactly: IQ4_NL, 4.5 bits a weight, in the
# blocks, and Q8_0 for the embeddings and the output layer, which is often tied to one of them.
global_config:
  quantize: {bits: 4, group_size: 32, grid: iq4_nl, algorithm: gptq}
module_type_configs:
  Embedding:
    quantize: {bits: 8, group_size: 32, grid: signed}
module_name_configs:
  lm_head:
    quantize: {bits: 8, group_size: 32, grid: signed}
