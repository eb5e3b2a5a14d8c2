"""`launch generate`: one prompt, or a JSONL file of requests that can be resumed."""
