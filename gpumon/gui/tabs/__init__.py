"""The tables under the plots."""
