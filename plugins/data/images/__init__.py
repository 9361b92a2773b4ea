"""Reading image files, and scaling their pixels."""
