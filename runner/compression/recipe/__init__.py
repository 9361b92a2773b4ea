"""Which methods each module gets, decided without changing the model."""
