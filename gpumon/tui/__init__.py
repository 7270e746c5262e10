"""The live view in a terminal. Only ``app`` imports Textual."""
