# For Hugging Face causal language models: GPTQ at 4 bits in the blocks, and 8 bits for the
# embeddings and for the output layer, which is often tied to one of them.
global_config:
  quantize: {bits: 4, group_size: 32, symmetric: false, algorithm: gptq}
module_type_configs:
  Embedding:
    quantize: {bits: 8}
module_name_configs:
  lm_head:
    quantize: {bits: 8}
