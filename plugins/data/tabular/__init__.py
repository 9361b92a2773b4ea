"""Reading tables: rows, numbers, features and labels."""
