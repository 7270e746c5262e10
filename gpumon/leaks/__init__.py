"""The verdict on one memory series."""
