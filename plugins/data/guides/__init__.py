"""Say in words and in code how each kind of data becomes a model's inputs, for a run's README.

The code repeats what the data sources do, without this package. tests/pipeline/standalone
holds the two together.
"""
