"""A sweep from the terminal, and what can be read from it."""

import csv
import itertools
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
from support import GPUMON, MIB, Run, gpumon, grid_spec, is_running, reached, wait_for, write_spec

from gpumon.protocol import metrics

SLEEPS = """
@gpumon.kernel(
    space={"ms": [8, 1, 4, 16]},
    shapes=[{"n": 1}, {"n": 2}],
    where=lambda config, shape: config["ms"] * shape["n"] <= 16,
)
def nap(config, shape, device):
    assert device == "cpu"
    def run():
        time.sleep(config["ms"] * shape["n"] / 1000)
        return 7
    return gpumon.Case(run, reference=lambda: time.sleep(0.02) or 7, flops=1e9, bytes=1e6)
"""


def test_a_sweep_names_the_fastest_config_of_each_shape(tmp_path, tune):
    run = tune(write_spec(tmp_path, SLEEPS))
    report = run.report()
    assert report["run"]["state"] == "finished"
    assert report["trials"] == {"total": 7, "ok": 7}
    best = sorted(report["best"], key=lambda row: row["shape"]["n"])
    assert [(row["shape"], row["config"]) for row in best] == [
        ({"n": 1}, {"ms": 1}),
        ({"n": 2}, {"ms": 1}),
    ]
    for row in best:
        assert row["time_ms"] >= row["shape"]["n"]
        assert row["tflops"] == pytest.approx(1 / row["time_ms"])
        assert row["gb_per_s"] == pytest.approx(1 / row["time_ms"])
        assert row["speedup"] == pytest.approx(row["reference_ms"] / row["time_ms"])
        assert row["retimed"]
        assert row["checked"]
    assert not any(process["alive"] for process in report["processes"])
    assert "ms=1" in run.stdout
    assert "Tuning spec" in run.stderr
    assert "Tuning" not in run.stdout


def test_exports_hold_the_documented_columns(tmp_path, tune):
    run = tune(write_spec(tmp_path, SLEEPS))
    for table, columns in {
        "trials": "time_s kernel shape config status time_ms timing compile_ms pid gpu error",
        "samples": "time_s source metric value",
        "events": "time_s kind message",
    }.items():
        gpumon("export", run.path, "-o", "out.csv", "--table", table)
        gpumon("export", run.folder.meta.id, "-o", "out.jsonl", "--table", table)
        rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
        lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
        assert len(rows) == len(lines) > 0
        assert list(rows[0]) == list(lines[0])
        assert list(rows[0])[: len(columns.split())] == columns.split()
        if table == "trials":
            assert [json.loads(row["config"]) for row in rows] == [line["config"] for line in lines]
            assert {(line["timing"], line["error"]) for line in lines} == {("measured", None)}


def test_a_live_run_can_be_listed_reported_exported_and_copied(tmp_path, start):
    run = start(grid_spec(tmp_path, 5, "if i == 3: wait_at('gate')"), "--workers", 1)
    reached(tmp_path, "gate")
    (listed,) = json.loads(gpumon("list", "--json").stdout)
    assert (listed["id"], listed["state"]) == (run.stdout.strip(), "running")
    assert listed["id"] in gpumon("list").stdout
    report = run.report()
    assert (report["run"]["state"], report["trials"]["total"]) == ("running", 3)
    gpumon("export", run.path, "-o", "live.jsonl")
    assert len(Path("live.jsonl").read_text().splitlines()) == 3
    copy = Run(shutil.copytree(run.path, tmp_path / "copy"))
    assert (copy.state.state, len(copy.state.trials.latest)) == ("interrupted", 3)
    assert "not live" in copy.ctl("stop", expect=2).stderr
    assert run.state.state == "running"


def test_the_backend_is_a_small_child_whose_workers_are_spawned(tmp_path):
    spec = grid_spec(tmp_path, 2, "import numpy; wait_at('gate')")
    with subprocess.Popen([*GPUMON, "tune", spec, "--out", "run"]) as command:
        worker = psutil.Process(reached(tmp_path, "gate"))
        backend = Run("run").backend
        assert backend.ppid() == command.pid
        assert os.getsid(backend.pid) == backend.pid
        assert worker.ppid() == backend.pid
        assert os.getpgid(worker.pid) == worker.pid
        assert "multiprocessing.spawn" in " ".join(worker.cmdline())
        mapped = " ".join(each.path for each in backend.memory_maps())
        assert not [name for name in ("torch", "Qt", "numpy") if name in mapped]
        assert backend.memory_info().rss < 60 * MIB
        (tmp_path / "gate").touch()
    assert command.returncode == 0


def test_every_process_in_the_tree_is_sampled(tmp_path, start):
    compiler = "import time; kept = b'x' * (80 << 20); time.sleep(600)"
    setup = f"leak(50); subprocess.run([sys.executable, '-c', {compiler!r}])"
    run = start(grid_spec(tmp_path, 1, setup), "--workers", 1)
    run.until(
        lambda state: (
            "Compilers" in state.curves.of(metrics.RSS)
            and state.curves.of(metrics.RSS)["Compilers"].last > 80 * MIB
        )
    )
    alive = [process for process in run.report()["processes"] if process["alive"]]
    peaks = {process["role"]: process["peak_rss_bytes"] for process in alive}
    assert peaks["worker"] > 50 * MIB
    assert peaks["compiler"] > 80 * MIB
    assert peaks["backend"] > 10 * MIB

    def sampled_is_all():
        tree = {run.backend.pid, *(child.pid for child in run.backend.children(recursive=True))}
        return {process.pid for process in run.state.processes.alive.values()} == tree

    wait_for(sampled_is_all)


@pytest.mark.parametrize(
    ("number", "state", "code"), [(signal.SIGINT, "stopped", 0), (signal.SIGTERM, "interrupted", 1)]
)
def test_a_signal_to_the_terminal_command_ends_the_run_cleanly(tmp_path, number, state, code):
    spec = grid_spec(tmp_path, 5, "if i == 2: wait_at('gate')")
    command = subprocess.Popen(
        [*GPUMON, "tune", spec, "--out", "run", "--workers", "1"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    worker = psutil.Process(reached(tmp_path, "gate"))
    os.killpg(command.pid, number)
    stdout, stderr = command.communicate(timeout=60)
    assert command.returncode == code
    assert "Best config" in stdout
    assert "gpumon resume" in stderr
    assert "Traceback" not in stderr
    assert not is_running(worker)
    assert (Run("run").state.state, len(Run("run").state.trials.latest)) == (state, 2)


def test_a_terminal_gets_a_progress_bar_with_the_time_left(tmp_path):
    spec = grid_spec(tmp_path, 9, "if i == 6: wait_at('gate')")
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    arguments = [*GPUMON, "tune", spec, "--workers", "1"]
    with subprocess.Popen(arguments, stderr=theirs, env=environment) as command:
        shown = b""
        while b"6 / 9" not in shown or b" left" not in shown:
            shown += os.read(ours, 4096)
        (tmp_path / "gate").touch()
    os.close(ours)
    os.close(theirs)
    assert "━" in shown.decode(errors="replace")
    assert command.returncode == 0


def test_an_existing_out_is_never_overwritten(tmp_path, tune):
    spec = grid_spec(tmp_path, 1)
    run = tune(spec)
    before = run.folder.journal.read_bytes()
    for taken in (run.path, spec, tmp_path):
        assert "already exists" in gpumon("tune", spec, "--out", taken, expect=2).stderr
    assert run.folder.journal.read_bytes() == before
    (tmp_path / "empty").mkdir()
    gpumon("tune", spec, "--out", "empty")


def test_editing_the_spec_does_not_change_a_live_run(tmp_path, start):
    spec = grid_spec(tmp_path, 4, "if i == 1: wait_at('gate')")
    run = start(spec, "--workers", 1, "--max-tasks", 1)
    reached(tmp_path, "gate")
    spec.write_text("half of an edit (")
    (tmp_path / "gate").touch()
    assert run.finish().state == "finished"
    run.assert_each_once(4)


def test_a_spec_imports_its_neighbours_and_keeps_the_working_folder(tmp_path, tune):
    (tmp_path / "sub dir").mkdir()
    (tmp_path / "sub dir" / "helper.py").write_text("SIZES = {'b', 'a', 'c'}")
    (tmp_path / "random.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "data.txt").write_text("x")
    body = """
    import helper, random
    @gpumon.kernel(space={"name": helper.SIZES, "f": [len, lambda x: 1], "r": [random.random()]})
    def k(config, shape, device):
        assert config["f"](Path("data.txt").read_text()) == 1
        return work
    """
    spec = write_spec(tmp_path / "sub dir", body, "my spec é.py")
    script = Path(sys.executable).with_name("gpumon")  # `python -m` would import that random.py
    subprocess.run([script, "tune", spec, "--out", "run", "--max-tasks", "2"], check=True)
    state = Run("run").state
    assert state.trials.statuses == {"ok": 6}
    assert {trial.candidate.config["f"] for trial in state.trials.latest} == {"len", "<lambda>"}


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder


def test_workers_run_in_an_environment_that_has_no_gpumon(tmp_path, tune, bare_python):
    setup = f"""
    import importlib.util
    assert sys.prefix == {str(bare_python)!r}
    assert not importlib.util.find_spec("msgspec")
    """
    run = tune(grid_spec(tmp_path, 2, setup), "--python", bare_python)
    run.assert_each_once(2)
    gpumon("reproduce", run.path, 1, "-o", "one.py")
    subprocess.run([bare_python / "bin" / "python", "one.py"], check=True)


@pytest.mark.parametrize("spec", [None, "cpu_suite", "needs_torch.py"])
def test_a_missing_torch_comes_with_its_remedy(tmp_path, tune, bare_python, spec):
    (tmp_path / "needs_torch.py").write_text("import gpumon\nimport torch\n")
    run = tune(*filter(None, [spec]), "--python", bare_python, expect=2)
    assert f"{bare_python}/bin/python -m pip install torch" in run.stderr
    assert len(run.stderr.splitlines()) == 1
    assert spec != "needs_torch.py" or "needs_torch.py:2:" in run.stderr


def test_the_default_with_no_gpu_is_the_cpu_suite(tune, no_gpu):
    state = tune("--trials", 14, "--workers", 1).state
    assert (state.plan.name, state.plan.device) == ("cpu_suite", "cpu")
    assert state.trials.statuses == {"ok": 14}
    assert {trial.candidate.kernel for trial in state.trials.latest} == set(state.plan.kernels)
    assert all(trial.outcome.checked and trial.outcome.time_ms > 0 for trial in state.trials.latest)


def test_a_sample_of_a_huge_space_follows_its_seed(tmp_path, tune):
    body = """
    @gpumon.kernel(space={c: range(1000) for c in "abc"}, where=lambda c, s: c["a"] % 2)
    def k(config, shape, device):
        return work
    """
    spec = write_spec(tmp_path, body)

    def sample(seed):
        trials = tune(spec, "--trials", 6, "--seed", seed).state.trials.latest
        return {tuple(trial.candidate.config.values()) for trial in trials}

    first = sample(1)
    assert len(first) == 6
    assert all(a % 2 for a, _, _ in first)
    assert sample(1) == first
    assert not sample(2) & first


def test_a_budget_ends_the_search_and_still_names_a_winner(tmp_path, tune):
    state = tune(grid_spec(tmp_path, 10**9), "--budget", "1s").state
    assert state.state == "finished"
    assert state.plan.total == len(state.trials.latest) > 0
    assert state.trials.winners()[0].retimed


def test_on_a_cpu_one_candidate_is_timed_at_a_time(tmp_path, tune):
    body = """
    @gpumon.kernel(space={"i": range(9)})
    def k(config, shape, device):
        calls = []
        def run():
            began = time.monotonic()
            time.sleep(0.005)
            if calls:
                note("calls", f"{began} {time.monotonic()} {os.getpid()}")
            calls.append(1)
        return run
    """
    tune(write_spec(tmp_path, body), "--workers", 3).assert_each_once(9)
    lines = (tmp_path / "calls").read_text().splitlines()
    calls = sorted(tuple(map(float, line.split())) for line in lines)
    assert len({pid for _, _, pid in calls}) > 1
    assert all(end <= start for (_, end, _), (start, _, _) in itertools.pairwise(calls))
