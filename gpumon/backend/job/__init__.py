"""Another program's job as the workload of a run: attached to, or wrapped."""
