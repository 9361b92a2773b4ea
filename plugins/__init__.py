"""Everything that has alternatives. Installed as `runner_plugins`."""
