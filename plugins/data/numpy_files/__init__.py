"""Reading NumPy archives."""
