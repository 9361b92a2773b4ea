"""The built-in compression methods: quantize, prune, palettize and binarize."""
