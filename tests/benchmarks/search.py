"""`--search model` through the real command, beside its peers, on spaces measured on real GPUs."""

import contextlib
import csv
import gzip
import io
import json
import math
import os
import random
import statistics
import time
import warnings
from pathlib import Path

from support import Run, gpumon

from gpumon.protocol.events import Trial
from gpumon.protocol.records import Candidate
from gpumon.search.model import Model
from gpumon.search.strategy import Listed, Told

SEEDS = range(int(os.environ.get("GPUMON_SEEDS", "20")))
HELD_OUT = "pnpoly"
MOST = 100
SPEC = """
import csv, gzip
import gpumon

names, *rows = csv.reader(gzip.open({path!r}, "rt"))
TIMES = {{tuple(map(int, row[:-1])): row[-1] for row in rows}}
SPACE = {{name: sorted(set(column)) for name, column in zip(names, zip(*TIMES))}}

@gpumon.kernel(SPACE, where=lambda config, shape: tuple(config.values()) in TIMES)
def kernel(config, shape, device):
    time_ms = float(TIMES[tuple(config.values())])  # which raises for a config that failed
    return gpumon.Case(lambda: None, timer=lambda run: time_ms)
"""


class Space:
    def __init__(self, path, folder):
        with gzip.open(path, "rt") as file:
            (*self.names, _), *rows = csv.reader(file)
        self.name = path.name.removesuffix(".csv.gz")
        self.kernel, self.folder = self.name.partition("-")[0], folder / self.name
        self.times = {tuple(map(int, row[:-1])): float(row[-1] or "inf") for row in rows}
        columns = map(set, zip(*self.times, strict=True))
        self.values = dict(zip(self.names, map(sorted, columns), strict=True))
        self.best_ms = min(self.times.values())
        self.folder.mkdir()
        (self.folder / "spec.py").write_text(SPEC.format(path=str(path)))

    def tune(self, name, *options):
        out = self.folder / name
        common = ("--search", "model", "--device", "cpu", "--workers", 1, "--out", out)
        gpumon("tune", self.folder / "spec.py", *common, *options, timeout=900)
        return [tuple(each.candidate.config.values()) for each in Run(out).events(Trial)]

    def score(self, tried, count=None):
        return self.best_ms / min(self.times[each] for each in tried[:count])

    def trials_to_5_percent(self, tried):
        close = (n for n, each in enumerate(tried, 1) if self.times[each] <= 1.05 * self.best_ms)
        return next(close, math.inf)


def by_chance(space, seed):
    return random.Random(seed).sample(list(space.times), len(space.times))


def by_optuna(space, seed):
    """It has no `where`. A config that is not allowed, or is a repeat, costs it no trial."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, tried = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), {}
    while len(tried) < MOST and len(study.get_trials(deepcopy=False)) < 4 * MOST:
        trial = study.ask()
        config = tuple(v[trial.suggest_int(n, 0, len(v) - 1)] for n, v in space.values.items())
        study.tell(trial, space.times.get(config, math.inf))
        if config in space.times:
            tried[config] = None
    return list(tried)


def by_kernel_tuner(space, seed):
    """In its simulation mode, with its defaults."""
    import kernel_tuner
    import numpy as np

    def is_allowed(config):
        return tuple(config[name] for name in space.names) in space.times

    if not (cache := space.folder / "cache.json").exists():
        costs = dict.fromkeys(("compile_time", "verification_time", "benchmark_time"), 0)
        rows = {
            ",".join(map(str, config)): dict(zip(space.names, config, strict=True))
            | {"time": time_ms if time_ms < math.inf else "RuntimeFailedConfig", **costs}
            for config, time_ms in space.times.items()
        }
        about = {"device_name": "GPU", "kernel_name": "k", "problem_size": 1, "objective": "time"}
        space_itself = {"tune_params_keys": space.names, "tune_params": space.values}
        cache.write_text(json.dumps(about | space_itself | {"cache": rows}, indent=0))
    random.seed(seed)
    np.random.seed(seed)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results, _ = kernel_tuner.tune_kernel(
            *("k", "__global__ void k() {}", 1, [], space.values),
            restrictions=is_allowed,
            cache=str(cache),
            simulation_mode=True,
            strategy="genetic_algorithm",
            strategy_options={"max_fevals": 3 * MOST},
        )
    return list(dict.fromkeys(tuple(each[name] for name in space.names) for each in results))


def choosing_ms(space):
    """CPU time, over the hundred trials that end at 1,000."""
    configs, model = list(space.times), Model(0, None, stops_itself=False)
    named = (dict(zip(space.names, each, strict=True)) for each in configs)
    model.ask()
    model.offer(Listed([Candidate(n, "k", {}, each) for n, each in enumerate(named)]))
    times_s = []
    for _ in range(1000):
        began_s, candidate = time.thread_time(), model.ask()
        time_ms = space.times[configs[candidate.id]]
        model.tell(Told(candidate, time_ms if time_ms < math.inf else None))
        times_s.append(time.thread_time() - began_s)
    return 1000 * statistics.mean(times_s[-100:]), 1000 * max(times_s[-100:])


def lines_of(name, runs):
    """``runs`` are pairs of a space and the configs that were tried, in order."""
    held_out = [each for each in runs if each[0].kernel == HELD_OUT]
    others = [each for each in runs if each[0].kernel != HELD_OUT]
    for label, part in (("all", runs), ("developed on", others), (HELD_OUT, held_out)):
        scores = (statistics.mean(s.score(tried, n) for s, tried in part) for n in (25, 50, 100))
        needed = statistics.median(s.trials_to_5_percent(tried) for s, tried in part)
        close = sum(s.score(tried) >= 1 / 1.05 for s, tried in part)
        yield (
            f"{name}, {label}: {' '.join(f'{each:.3f}' for each in scores)} after 25, 50 and 100; "
            f"{needed:g} trials to 5%; {close} of {len(part)} ended within 5%, after a median of "
            f"{statistics.median(len(tried) for _, tried in part):g}"
        )


def run(folder):
    paths = sorted(Path(os.environ.get("GPUMON_SPACES", folder)).absolute().glob("*.csv.gz"))
    if not paths:
        yield "Skipped: set GPUMON_SPACES to a folder of spaces, as in docs/benchmarks.md."
        return
    spaces = [Space(each, folder) for each in paths]
    cases = [(space, seed) for space in spaces for seed in SEEDS]
    yield from lines_of("model", [(s, s.tune(f"cold{n}", "--seed", n)) for s, n in cases])
    for space in spaces:
        space.tune("source", "--trials", MOST, "--seed", 1000)

    def warm(space, seed):
        others = [each for each in spaces if each.kernel == space.kernel and each is not space]
        source = others[seed % len(others)].folder / "source"
        return space.tune(f"warm{seed}", "--warm-start", source, "--seed", seed, "--trials", MOST)

    searches = {"warm start": warm, "random": by_chance}
    searches |= {"Kernel Tuner's GA": by_kernel_tuner, "Optuna's TPE": by_optuna}
    for name, search in searches.items():
        yield from lines_of(name, [(space, search(space, seed)) for space, seed in cases])
    mean_ms, most_ms = choosing_ms(max(spaces, key=lambda each: len(each.times)))
    yield f"choosing at 1,000 trials: {mean_ms:.1f} ms of CPU, and at most {most_ms:.1f} ms"
