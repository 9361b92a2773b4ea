"""The kinds of task: how a model of each is trained, compared with the float model, and read."""
