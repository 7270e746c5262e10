"""What the window is made of: the theme, small widgets, tables, and work off its thread."""
