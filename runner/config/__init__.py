"""The config's keys and types, and turning a `_target_` into an object."""
