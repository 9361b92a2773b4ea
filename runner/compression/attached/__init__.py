"""What compression adds to a model's modules."""
