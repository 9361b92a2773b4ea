"""Reading sound files."""
