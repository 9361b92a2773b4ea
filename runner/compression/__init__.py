"""Rules, plans, weight stacks, the packed file and runtime modes. No Hydra or Lightning."""
