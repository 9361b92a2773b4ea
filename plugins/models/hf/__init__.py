"""`model=hf`: any Hugging Face model, with the class and the task that its own config names."""
