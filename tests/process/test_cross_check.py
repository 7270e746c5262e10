"""With no reference, configs are checked against each other. Every view agrees on the result."""

import json

import pandas as pd
import pytest
from support import Run, gpumon, reached, write_spec

from gpumon.protocol.events import RetimeStarted, TrialStarted
from gpumon.sources.folder import FolderSource
from gpumon.state.processes import Processes

SUM = """
import numpy as np

@gpumon.kernel(space={"name": NAMES})
def total(config, shape, device):
    name, x = config["name"], np.random.rand(64, 1000)
    if name == "held": wait_at("gate")
    kept = 600 if name.startswith("bad") else 1000
    return lambda: time.sleep(0.001 if kept < 1000 else 0.02) or x[:, :kept].sum(1)
"""


def sum_spec(folder, *names):
    return write_spec(folder, SUM.replace("NAMES", repr(list(names))))


def table_of(source, path):
    gpumon("export", source, "-o", path)
    return pd.read_parquet(path)


def by_the_manual(trials):
    timed = trials[trials.status == "ok"]
    best = timed.loc[timed.groupby(["kernel", "shape"]).time_ms.idxmin()]
    return {row.kernel: json.loads(row.config) for row in best.itertuples()}


def winners_of(source):
    best = json.loads(gpumon("report", source, "--json").stdout)["best"]
    return {row["kernel"]: row["config"] for row in best}


def statuses(trials):
    return {json.loads(row.config)["name"]: row.status for row in trials.itertuples()}


def test_a_wrong_config_that_is_first_and_fastest_is_outvoted_everywhere(tmp_path, tune):
    run = tune(sum_spec(tmp_path, "bad", "a", "b"), "--max-tasks", 1)
    assert "2 ok, 1 wrong" in run.stdout and "unchecked" not in run.stdout
    assert "disagrees with 2 configs" in run.stdout
    assert "bad" not in gpumon("report", run.path, "--triton").stdout
    trials = table_of(run.path, table := tmp_path / "t.parquet")
    assert statuses(trials) == {"bad": "wrong", "a": "ok", "b": "ok"}
    assert trials.checked.all() and not trials.cut_short.any()
    assert not any(run.outcomes("name")[name].cut_short for name in "ab")
    gpumon("export", run.path, "-o", archive := tmp_path / "run.gpumon")
    assert winners_of(run.path) == winners_of(table) == winners_of(archive) == by_the_manual(trials)


def test_a_worker_is_idle_once_it_has_cross_checked(tmp_path, tune):
    run = tune(sum_spec(tmp_path, "bad", "a", "b"), "--workers", 1)
    processes, in_flight = Processes(), []
    for event in FolderSource(run.folder).events():
        if isinstance(event, TrialStarted | RetimeStarted):
            in_flight.append((type(event), processes.in_flight()))
        processes.apply(event)
    assert in_flight == [(TrialStarted, ())] * 3 + [(RetimeStarted, ())] * 2


def test_votes_outlast_their_backend(tmp_path, start):
    run = start(sum_spec(tmp_path, "bad", "a", "held"), "--workers", 1)
    reached(tmp_path, "gate")
    run.backend.kill()
    run.finish()
    assert "best so far, unchecked" in gpumon("report", run.path, "--triton").stdout
    (tmp_path / "gate").touch()
    gpumon("resume", run.path)
    assert run.report()["trials"] == {"total": 3, "ok": 2, "wrong": 1}


def test_many_wrong_configs_do_not_crowd_the_honest_ones_out(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"i": range(105)})
    def k(config, shape, device):
        if config["i"] < 35:
            return lambda: 1
        return lambda: work() and 2
    """
    report = tune(write_spec(tmp_path, body)).report()
    assert report["trials"] == {"total": 105, "ok": 70, "wrong": 35}
    (best,) = report["best"]
    assert best["config"]["i"] >= 35 and best["checked"] and best["retimed"]


KINDS = """
import random
import numpy as np

AT_IMPORT, UNSEEDED = np.random.rand(500), np.random.default_rng().random(500)
IN_SEQUENCE, SHARED, CACHE = np.random.default_rng(0), np.zeros(500), {}

def kind(function):
    def set_up(config, shape, device):
        return function(config["odd"] == 1, np.random.rand(500))
    set_up.__name__ = function.__name__
    return gpumon.kernel(space={"odd": [0, 1, 2, 3]})(set_up)

@kind
def wrong_nested(odd, x): return lambda: {"n": 3, "parts": (x, [x.sum() - odd, "text"]), "k": print}
@kind
def wrong_in_place(odd, x): return lambda: np.add(x, 1 + odd, out=x)
@kind
def wrong_integer(odd, x): return lambda: np.bincount((x[odd:] * 9).astype(int))
@kind
def wrong_beside_nan(odd, x): return lambda: np.where(x < 0.5, np.nan, x + odd)
@kind
def wrong_at_import(odd, x): return lambda: AT_IMPORT[10 * odd :].sum()
@kind
def wrong_by_python_s_generator(odd, x):
    values = [random.random() for _ in range(100)]
    return lambda: sum(values[odd:])
@kind
def wrong_in_a_long_list(odd, x): return lambda: [*range(20_000), 0.5 + odd]
@kind
def wrong_cached(odd, x):
    cached = CACHE.get("x") if CACHE else CACHE.setdefault("x", np.random.rand(500))
    return lambda: cached[: 490 if odd else 500].sum()
@kind
def wrong_in_one_value_of_many(odd, x):
    x = np.random.rand(1000, 1000).astype("float32")
    x[777, 777] += odd
    return lambda: x
@kind
def wrong_tail_of_a_shared_buffer(odd, x):
    n = 400 if odd else 500
    return lambda: (np.multiply(x[:n], 2, out=SHARED[:n]), SHARED)[1]
@kind
def wrong_for_writing_nothing(odd, x): return lambda: SHARED if odd else np.add(x, 2, out=SHARED)
@kind
def wrong_tail_of_fresh_memory(odd, x):
    def run():
        out = np.empty(100)
        out[: 80 if odd else 100] = x[: 80 if odd else 100]
        return out
    return run
@kind
def wrong_transposed(odd, x): return lambda: x[:400].reshape(20, 20, order="F" if odd else "C")
@kind
def wrong_order_of_a_list(odd, x): return lambda: sorted(x.tolist(), reverse=odd)
@kind
def wrong_order_of_close_values(odd, x): return lambda: (100 + x)[:: -1 if odd else 1]
@kind
def wrong_one_short(odd, x): return lambda: x[: 500 - odd]
@kind
def wrong_first_column_missing(odd, x): return lambda: x.reshape(20, 25)[:, int(odd) :]
@kind
def wrong_short_list(odd, x): return lambda: x.tolist()[: 500 - odd]
@kind
def wrong_none(odd, x): return lambda: None if odd else x
@kind
def wrong_race(odd, x):
    chance = random.SystemRandom()
    return lambda: (1 + x) * (np.arange(500) != (chance.randrange(500) if odd else -1))

@kind
def checked_reordered(odd, x): return lambda: x.astype("float32")[:: -1 if odd else 1].cumsum()[-1]
@kind
def checked_narrower(odd, x): return lambda: x.astype("float16") if odd else x
@kind
def checked_padded(odd, x):
    out = np.random.default_rng().random(100)
    return lambda: (np.copyto(out[:90], x[:90]), out)[1]

@kind
def other_shape(odd, x): return lambda: x.reshape(5 if odd else 10, -1).sum(1)
@kind
def other_padding(odd, x): return lambda: np.pad(x, (0, 12 * odd))
@kind
def other_lack_of_padding(odd, x): return lambda: np.pad(x, (0, 0 if odd else 12))
@kind
def other_precision(odd, x): return lambda: x.astype("float16").astype(float) if odd else x
@kind
def other_inputs(odd, x):
    more = np.random.rand(12 if odd else 10)
    return lambda: more.sum()
@kind
def other_dropout(odd, x): return lambda: x * (np.random.rand(500)[:: -1 if odd else 1] < 0.5)
@kind
def other_by_chance(odd, x):
    x = np.random.default_rng().random(500) if odd else x
    return lambda: x * 2

@kind
def any_inputs_of_each_worker(odd, x): return lambda: UNSEEDED * 2
@kind
def any_inputs_in_sequence(odd, x): return IN_SEQUENCE.random(500).sum
@kind
def unchecked_circle(odd, x):
    circle = []
    return circle.append(circle) or (lambda: circle)
@kind
def unchecked_nothing(odd, x): return lambda: None
@gpumon.kernel(space={"order": ["C", "F"], "block": [1, 2]})
def unchecked_layouts(config, shape, device):
    return lambda: np.arange(400.0).reshape(20, 20, order=config["order"])
@gpumon.kernel(space={"odd": [0, 1]})
def unchecked_one_against_one(config, shape, device): return lambda: config["odd"]
"""


def test_only_outputs_that_ought_to_agree_are_outvoted(tmp_path, tune):
    run = tune(write_spec(tmp_path, KINDS), "--workers", 2, "--max-tasks", 25)
    trials = table_of(run.path, tmp_path / "t.parquet").sort_values("config")
    right = ("ok", True)
    expected = {
        "wrong": [right, ("wrong", True), right, right],
        "checked": [right] * 4,
        "other": [right, ("ok", False), right, right],
    }
    unexpected = {}
    for kernel, rows in trials.groupby("kernel"):
        found, kind = list(zip(rows.status, rows.checked, strict=True)), kernel.partition("_")[0]
        if kind == "any":
            found = [(status, False) for status, _ in found]
        if found != expected.get(kind, [("ok", False)] * len(rows)):
            unexpected[kernel] = found, list(rows.error.dropna())
    assert unexpected == {}
    assert winners_of(run.path) == by_the_manual(trials.sort_index())


def test_torch_is_seeded_even_if_a_set_up_is_first_to_import_it(tmp_path, tune):
    pytest.importorskip("torch")
    body = """
    @gpumon.kernel(space={"kept": [4096, 4350, 5000]})
    def k(config, shape, device):
        import torch
        x = torch.rand(64, 4350).bfloat16()
        return lambda: x[:, : config["kept"]].sum(1)
    """
    run = tune(write_spec(tmp_path, body), "--device", "cpu")
    assert run.report()["trials"] == {"total": 3, "ok": 2, "wrong": 1}


def test_a_winner_that_nothing_checked_says_so_wherever_it_is_shown(tmp_path, tune):
    run = tune(sum_spec(tmp_path, "bad", "a"))
    gpumon("export", run.path, "-o", page := tmp_path / "run.html")
    for text in (run.stdout, gpumon("report", run.path, "--triton").stdout, page.read_text()):
        assert "unchecked" in text
    assert run.report()["best"][0]["checked"] is False


def test_a_finalist_that_fails_its_second_check_is_wrong_everywhere(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"name": ["flaky", "lucky", "steady", "slow"]})
    def k(config, shape, device):
        again = (seen := HERE / (name := config["name"])).exists()
        seen.touch()
        ms = {"flaky": 1, "lucky": 40 if again else 2, "steady": 10, "slow": 60}[name]
        return gpumon.Case(lambda: time.sleep(ms / 1000) or 7 + (again and ms == 1), lambda: 7)
    """
    run = tune(write_spec(tmp_path, body))
    assert "3 ok, 1 wrong" in run.stdout and "output is 8, not 7" in run.stdout
    trials = table_of(run.path, table := tmp_path / "t.parquet")
    assert statuses(trials) == {"flaky": "wrong", "lucky": "ok", "steady": "ok", "slow": "ok"}
    winners = {"k": {"name": "steady"}}
    assert winners_of(run.path) == winners_of(table) == by_the_manual(trials) == winners


def test_lucky_first_timings_do_not_keep_the_fastest_out_of_the_finals(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"i": range(4)})
    def k(config, shape, device):
        again = (seen := HERE / str(config["i"])).exists()
        seen.touch()
        return lambda: time.sleep(0.015 if config["i"] == 3 else 0.05 if again else 0.001)
    """
    (best,) = tune(write_spec(tmp_path, body)).report()["best"]
    assert (best["config"], best["retimed"]) == ({"i": 3}, True)


def test_a_shard_with_too_few_votes_borrows_some(tmp_path):
    spec, out = sum_spec(tmp_path, "bad", "a", "b", "c"), tmp_path / "run"
    for shard in range(3):
        gpumon("tune", spec, "--shard", f"{shard}/3", "--out", out, expect=None)
    trials = table_of(out, tmp_path / "t.parquet")
    assert statuses(trials) == {"bad": "wrong"} | dict.fromkeys("abc", "ok")
    assert Run(out).report()["trials"] == {"total": 4, "ok": 3, "wrong": 1}
    assert trials.checked.all() and "bad" not in winners_of(out)["total"].values()
