"""Example models, sized from the data."""
