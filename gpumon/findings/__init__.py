"""Findings: facts about a run, drawn from its state."""
