"""Work across runs: shared baselines, sweeps, reports and the recipe search."""
