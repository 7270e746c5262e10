"""A script for any Python: prints what the inspection in a folder found, as JSON."""

import contextlib
import importlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    with contextlib.suppress(OSError):  # if memory runs out, this goes before the job does
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ.pop("DEBUGINFOD_URLS", None)  # memray would ask those servers for symbols
    sys.path.append(str(Path(__file__).with_name("site")))
    reading = importlib.import_module("_gpumon_probe.inspector.reading")
    json.dump(reading.read(sys.argv[1]), sys.stdout)
