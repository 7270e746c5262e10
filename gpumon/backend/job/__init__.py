"""Another program's job as the subject of a run: one that was attached to, or one that is wrapped."""
