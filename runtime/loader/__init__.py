"""Finding and reading a checkpoint in the Hugging Face layout."""
