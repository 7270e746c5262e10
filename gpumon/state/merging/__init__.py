"""Several runs' states as one."""
