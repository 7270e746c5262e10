"""Readers of what earlier releases stored. Nothing here changes when the product does."""
