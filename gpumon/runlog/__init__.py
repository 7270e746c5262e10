"""The run folder: its files, its journal, and the list of runs."""
