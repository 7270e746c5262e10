"""Which candidate to try next: grid, random and model, behind ``strategy.Strategy``."""
