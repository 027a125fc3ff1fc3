"""Running generated code. `client` is our side; the other modules run in the helper process."""
