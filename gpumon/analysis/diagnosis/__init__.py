"""From a run's events to verdicts and findings, at a cost that does not grow with the run."""
