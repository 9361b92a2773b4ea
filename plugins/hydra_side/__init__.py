"""What Hydra must find in its own namespace. Hydra imports it on every start: keep it light."""
