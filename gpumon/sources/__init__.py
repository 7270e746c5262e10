"""Opening a folder, a file, shards or another host as one ``Source``."""
