"""The YAML config groups; a package only so that Hydra can find them."""
