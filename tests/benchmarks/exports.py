"""The time and memory that `gpumon export` takes for a table of trials."""

import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace

import reference
from support import GPUMON, MIB

from gpumon.runlog.packing import pack
from gpumon.runlog.past.overview import FILE, read_overview
from gpumon.runlog.segments import TABLES, Segment, list_segments

REPEATS = 3
# A child's peak begins at its parent's, so a small parent stands between.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(bool(status))
"""


def export(run_path, output):
    """Seconds from the command's start to its end, and its peak RSS."""
    command = [sys.executable, "-S", "-c", MEASURE, *GPUMON, "export", run_path, "-o", output]
    began = time.monotonic()
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    elapsed_s, size_bytes = time.monotonic() - began, output.stat().st_size
    output.unlink()
    return elapsed_s, int(done.stdout) * 1024, size_bytes, done.stderr


def repeated(week, path, times):
    """The week's segments, end to end. Writing ten weeks would take hours."""
    segments, overview, index = list_segments(week.path), read_overview(week.path), []
    (path / "segments").mkdir(parents=True)
    shutil.copy(week.path / "meta.json", path)  # with no ending, it is an interrupted run
    (path / "journal.jsonl").touch()
    for shift in range(0, times * segments[-1].end, segments[-1].end):
        for each in segments:
            copy = Segment(path, each.first + shift, each.end + shift)
            for table in TABLES:
                copy.table(table).symlink_to(each.table(table))
        index += [replace(e, first=e.first + shift, end=e.end + shift) for e in overview.segments]
    (path / FILE).write_bytes(pack(replace(overview, segments=index)))  # or it is all replayed
    return path


def run(folder):
    tenth, week = reference.week(folder, 0.1), reference.week(folder, 1)
    sizes = {10**5: tenth.path, 10**6: week.path, 10**7: repeated(week, folder / "ten", 10)}
    for trials, path in sizes.items():
        for ending in ("csv", "jsonl", "parquet"):
            runs = [
                export(path, folder / f"trials.{ending}")
                for _ in range(1 if trials > 10**6 else REPEATS)
            ]
            times_s, peaks, files, messages = zip(*runs, strict=True)
            assert all(f"Wrote {trials:,} rows" in message for message in messages)
            yield (
                f"{trials:,} trials to .{ending}: {statistics.median(times_s):.1f} s, "
                f"at most {max(peaks) / MIB:.0f} MiB of memory, a file of {files[0] / MIB:,.0f} MiB"
            )
