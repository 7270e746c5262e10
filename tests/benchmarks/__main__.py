"""The project's benchmarks: `python tests/benchmarks [NAME...]`. Methods: docs/benchmarks.md."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

NAMES = [
    "window",
    "backend",
    "sampling",
    "leaks",
    "alarms",
    "triton_leak",
    "lines",
    "probe",
    "wrapping",
    "compiles",
    "tuned_job",
    "search",
    "recycling",
    "kills",
    "logs",
    "exports",
    "remote",
    "shards",
    "scale",
    "live",
    "watch",
    "soak",
]

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent))
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
    for name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GPUMON_HOME"] = folder
            print(f"{name}:", flush=True)
            for line in importlib.import_module(name).run(Path(folder)):
                print(f"  {line}", flush=True)
