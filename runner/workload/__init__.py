"""The user's model, and the batches that it is called with."""
