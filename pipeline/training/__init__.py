"""The model and tokenizer factory, and the training loop."""
