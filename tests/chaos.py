"""Killing workers and backends at random, for a test and for a benchmark."""

import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass

import psutil
from support import Run, gpumon, grid_spec, is_running, wait_for

from gpumon.protocol.events import Trial, TrialStarted
from gpumon.runlog.reader import FolderReader


@dataclass
class Aftermath:
    state: str
    statuses: dict
    lost: int
    doubled: int
    started_again_after_finishing: int
    orphans: int
    worker_kills: int
    backend_kills: int
    slowest_cleanup_s: float


def run_chaos(folder, candidates, worker_kills, backend_kills, seed):
    generator = random.Random(seed)
    # The last candidate waits, so that the run cannot end before every kill is dealt.
    setup = f"subprocess.run(['sleep', '0.02'])\nif i == {candidates - 1}: wait_at('gate')"
    spec = grid_spec(folder, candidates, setup)
    gpumon("tune", spec, "--out", folder / "run", "--workers", 3, "--max-tasks", 25, "--detach")
    run = Run(folder / "run")
    victims = ["worker"] * worker_kills + ["backend"] * backend_kills
    generator.shuffle(victims)
    moments = sorted(generator.randrange(candidates * 9 // 10) for _ in victims)
    journal, done, seen, kills, slowest_s = (
        FolderReader(run.path),
        0,
        set(),
        Counter(),
        0,
    )
    backend = run.backend
    for victim, moment in zip(victims, moments, strict=True):
        while done < moment:
            time.sleep(0.005)
            done += sum(isinstance(event, Trial) for event in journal.events())
        time.sleep(generator.random() * 0.03)  # anywhere in a candidate, not only at its start
        tree = backend.children(recursive=True)
        seen.update(tree)
        if victim == "backend":
            backend.kill()
            began = time.monotonic()
            wait_for(lambda tree=tree: not any(map(is_running, tree)))
            slowest_s = max(slowest_s, time.monotonic() - began)
            wait_for(lambda: not run.folder.has_backend())
            gpumon("resume", run.path, "--detach")
            backend = run.backend
        else:
            wait_for(lambda backend=backend: _kill_a_worker(backend, generator))
        kills[victim] += 1
    (folder / "gate").touch()
    state = run.finish()
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not any(map(is_running, seen)), timeout_s=2)
    rows, repeats = Counter(), 0
    for event in FolderReader(run.path).events():
        if isinstance(event, Trial):
            rows[event.candidate.config["i"]] += 1
        elif isinstance(event, TrialStarted):
            repeats += event.candidate.config["i"] in rows
    return Aftermath(
        state=state.state,
        statuses=dict(state.trials.statuses),
        lost=candidates - len(rows),
        doubled=sum(rows.values()) - len(rows),
        started_again_after_finishing=repeats,
        orphans=sum(map(is_running, seen)),
        worker_kills=kills["worker"],
        backend_kills=kills["backend"],
        slowest_cleanup_s=slowest_s,
    )


def _kill_a_worker(backend, generator):
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        workers = [
            each for each in backend.children() if "--multiprocessing-fork" in each.cmdline()
        ]
        generator.choice(workers).kill()
        return True
    return False
