"""Whether `--inspect auto` names the line of each planted leak, how soon, and at what cost."""

import itertools
import statistics
import subprocess
import sys
import time

from planted import HELD_OUT, LEAKS, plant
from support import GPUMON, Run, wait_for

from gpumon.protocol.events import Found, Inspected, InspectionStarted

AT_ONCE, PATIENCE_S, TARGET_S = 6, 300, 60
PACE = """
import pathlib, sys, time
while not pathlib.Path(sys.argv[1]).exists():
    began, cpu_s, steps = time.monotonic(), time.process_time(), 0
    while time.monotonic() - began < 0.25:
        steps += bool([{"id": str(i)} for i in range(1000)])
    print(time.time(), steps / (time.process_time() - cpu_s), flush=True)
"""


def _start(out, *command, options=()):
    line = [*GPUMON, "run", *options, "--out", out, "--", sys.executable, *command]
    job = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    job.stdout.readline()
    wait_for((out / "journal.jsonl").exists)
    return job, Run(out)


def _try(folder, kinds):
    """For each: the place of the right line among the sites, and the seconds since the note."""
    planted = [plant(folder, kind) for kind in kinds]
    jobs = [_start(p.with_suffix(""), p, options=("--inspect", "auto")) for p, _ in planted]
    deadline_s = time.monotonic() + PATIENCE_S
    for kind, (path, line), (job, run) in zip(kinds, planted, jobs, strict=True):
        while not run.state.inspections.count and time.monotonic() < deadline_s:
            time.sleep(1)
        path.with_suffix(".end").touch()
        job.wait()
        leaks = [each for each in run.events(Found) if each.kind == "leak"]
        named = next((each for each in leaks if each.sites), None)
        lines = [site.line for site in named.sites] if named else []
        after_s = named.time_s - leaks[0].time_s if named else None
        if not leaks:
            kind += " (which was not found to leak)"
        yield kind, lines.index(line) + 1 if line in lines else None, after_s, len(lines)


def _cost(folder):
    """Of a job that does nothing but allocate, which is the worst case. Its pace is by CPU time."""
    (script := folder / "pace.py").write_text(PACE)
    job, run = _start(folder / "pace", script, gate := folder / "pace.end")
    time.sleep(8)
    run.ctl("inspect")
    time.sleep(8)
    gate.touch()
    paces = [tuple(map(float, line.split())) for line in job.communicate()[0].splitlines()]
    began = run.state.began
    start_s, end_s = (
        began.unix_s + run.events(kind)[0].time_s - began.time_s
        for kind in (InspectionStarted, Inspected)
    )
    before = statistics.median(rate for at_s, rate in paces if at_s < start_s)
    after = statistics.median(rate for at_s, rate in paces if at_s > end_s)
    lost_s = sum(
        (at_s - last_s) * (1 - rate / before)
        for (last_s, _), (at_s, rate) in itertools.pairwise(paces)
        if start_s < at_s and last_s < end_s
    )
    yield f"one inspection cost it {lost_s:.1f} s, which is {lost_s / 3600:.2%} of an hour"
    yield f"its pace afterwards was {after / before:.3f} of its pace before"


def _score(folder, kinds):
    results = []
    for start in range(0, len(kinds), AT_ONCE):
        results += _try(folder, kinds[start : start + AT_ONCE])
    for kind, place, after_s, count in results:
        when = f"{after_s:.0f} s after the note" if after_s else "never"
        yield f"{kind}: place {place} of {count}, {when}"
    waits_s = [after_s for _, place, after_s, _ in results if place in (1, 2)]
    soon = sum(each <= TARGET_S for each in waits_s)
    yield f"{len(waits_s)} of {len(results)} were in the top two, {soon} within {TARGET_S} s"


def run(folder):
    yield from _score(folder, list(LEAKS))
    yield "held out:"
    yield from _score(folder, list(HELD_OUT))
    yield from _cost(folder)
