"""Remove channels and heads: find those that are coupled, measure them, and refit what is left."""
