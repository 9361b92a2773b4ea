"""Run many jobs, each in a process of its own."""

import os

# Plugins are imported before the jobs are forked. Without this, one that calls
# `torch.cuda.is_available()` starts the driver, and then no forked process can use CUDA.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
