"""Compressing a model, saving it and running it. This needs torch, but no Hydra or Lightning."""

from runner.compression import old_names

old_names.install()
