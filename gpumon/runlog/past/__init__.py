"""A long run's sealed past: its Parquet files, its overview, and detail on demand."""
