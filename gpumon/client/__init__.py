"""Starting runs, following them and sending them commands."""
