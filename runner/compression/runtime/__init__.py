"""Runtime modes: putting kernels on a compressed model, and timing them."""
