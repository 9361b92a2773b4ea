"""Reading text, YAML and plain data, with errors that name the place."""
