"""A script for any Python: prints what the inspection in a folder found, as JSON.

Its arguments are the folder, and the bytes of memory that it may take.
"""

import contextlib
import importlib
import json
import os
import resource
import sys
from pathlib import Path

_FOR_SYMBOLS_BYTES = 512 << 20  # those of PyTorch take half of that

if __name__ == "__main__":
    with contextlib.suppress(OSError):  # if memory runs out, this goes before the job does
        Path("/proc/self/oom_score_adj").write_text("1000")
    room_bytes = int(sys.argv[2])
    with contextlib.suppress(ValueError):  # a lower limit is set already
        resource.setrlimit(resource.RLIMIT_DATA, (room_bytes, room_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.pop("DEBUGINFOD_URLS", None)  # memray would ask those servers for symbols
    sys.path.append(str(Path(__file__).with_name("site")))
    reading = importlib.import_module("_gpumon_probe.inspector.reading")
    json.dump(reading.read(sys.argv[1], room_bytes >= _FOR_SYMBOLS_BYTES), sys.stdout)
