"""Another program's job as the subject of a run: attached to, or wrapped."""
