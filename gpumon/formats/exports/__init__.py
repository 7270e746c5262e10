"""Writing a run as a table, an archive, a trace or a page."""
