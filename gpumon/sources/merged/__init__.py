"""Several sources read as one run: a sweep's shards, a job's ranks, or files of one job."""
