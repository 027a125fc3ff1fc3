"""Loading tokenizers, encoding fast, and the bytes of each token."""
