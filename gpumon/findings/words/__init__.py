"""The facts that each kind of finding stores, and how they read in either tense."""
