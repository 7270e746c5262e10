"""Starting runs, on this machine or another, and supervising a wrapped job."""
