"""Starting and finding Ray, and asking it about nodes."""
