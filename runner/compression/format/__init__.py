"""The packed file, as docs/packed-file.md specifies it."""
