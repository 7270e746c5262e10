"""A long run's sealed past: its Parquet files and its overview."""
