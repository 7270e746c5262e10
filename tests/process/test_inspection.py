"""Naming the line that leaks, through the real command."""

import subprocess
import sys
from pathlib import Path

import pytest
from planted import plant
from probe_support import other_pythons
from support import GPUMON, Run, gpumon, grid_spec, wait_for, write_spec

from gpumon.backend.inspection_order import InspectionOrder
from gpumon.protocol.events import Inspected, InspectionStarted, Trial, TrialStarted
from gpumon.runlog.parts import summary_of

SECRET = "hunter2-correct-horse"
SEVERAL = f"""
    import hoarder, numpy, signal
    class Row:
        def __getattribute__(self, name): os._exit(7)
        __hash__ = __eq__ = __len__ = __sizeof__ = lambda *_: os._exit(7)
    def leak_more(n):
        kept.append((Row(), "{SECRET}" * (2 * K + n % 2)))  # python
        ctypes.memset(libc.malloc(60 * K), 1, 60 * K)  # heap
        hoarder.remember(n)  # library
        kept.append(numpy.ones(4 * K))  # array
    def serve():
        for n in range(10**6):
            leak_more(n)
            time.sleep(0.05)
    threading.Thread(target=serve, daemon=True).start()
    import atexit
    atexit.register(lambda: print("memray" in sys.modules, signal.getsignal(signal.SIGURG).name))
"""
POOL = """\
import ctypes, multiprocessing, time
libc = ctypes.CDLL(None)
def task(_):
    libc.malloc(100_000)
    time.sleep(0.03)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print("began", flush=True)
    pool.map(task, range(10**4), 1)
"""


@pytest.fixture
def wrap(tmp_path):
    jobs = []

    def start(*command, options=(), **popen):
        out = tmp_path / f"job{len(jobs)}"
        line = [*GPUMON, "run", "--interval", "0.1", *options, "--out", out, "--", *command]
        jobs.append(job := subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **popen))
        assert job.stdout.readline() == "began\n"
        wait_for((out / "journal.jsonl").exists)
        run = Run(out)
        run.until(lambda state: any(each.rss_bytes for each in state.processes.alive.values()))
        run.job = job
        return run

    yield start
    for job in jobs:
        job.terminate()
        job.wait()
        job.stdout.close()


def inspected(run, is_enough, *options):
    """On a machine so busy that the job hardly runs, a window may see too few steps."""

    def once():
        printed = run.ctl("inspect", "--for", 2, *options).stdout
        inspection = run.state.inspections.latest[-1].inspection
        return is_enough({site.line for site in inspection.sites}) and (inspection, printed)

    return wait_for(once, 150)


def install_hoarder(folder):
    (folder / "hoarder-1.2.dist-info").mkdir(parents=True)
    (folder / "hoarder-1.2.dist-info/METADATA").write_text("Name: hoarder\nVersion: 1.2\n")
    (folder / "hoarder-1.2.dist-info/RECORD").write_text("hoarder.py,,\n")
    (folder / "hoarder.py").write_text("a = []\ndef remember(n):\n    a.append(bytes(50_000))\n")
    return str(folder)


def test_each_leak_of_a_job_is_named_and_no_decoy_is(tmp_path, wrap, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install_hoarder(tmp_path / "installed"))
    monkeypatch.setenv("MY_TOKEN", SECRET)
    path, line = plant(tmp_path, "mmap", SEVERAL)
    marks = {n: text.partition("  # ")[2] for n, text in enumerate(path.read_text().split("\n"), 1)}
    planted = {n for n, mark in marks.items() if mark.isalpha()}
    run = wrap(sys.executable, path)
    inspection, printed = inspected(run, lambda lines: lines == planted)
    sites = {marks[site.line]: site for site in inspection.sites}
    assert {mark: (site.function, site.region, site.library) for mark, site in sites.items()} == {
        "here": ("step", "mapped", None),
        "python": ("leak_more", "python", None),
        "heap": ("leak_more", "heap", None),
        "library": ("leak_more", "python", "hoarder"),
        "array": ("leak_more", "heap", None),
    }
    assert {site.file for site in inspection.sites} == {str(path)}
    assert sites["library"].version == "1.2" and sites["library"].text.startswith("hoarder.rem")
    stack = [call.function for call in sites["library"].stack if call.line]
    assert stack[:3] == ["remember", "leak_more", "serve"]
    assert {"Row", "mmap.mmap", "numpy.ndarray", "bytes"} <= {row.name for row in inspection.census}
    assert inspection.tracers[0].startswith("memray") and f"{path.name}:{line}" in printed
    assert SECRET not in printed + run.folder.journal.read_text()
    scratch = Path(summary_of(run.folder).socket).parent
    assert not list(scratch.glob("inspect*"))

    assert "not one of this run's" in run.ctl("inspect", "--pid", 1, expect=2).stderr
    assert "no worker 3" in run.ctl("inspect", "--worker", 3, expect=2).stderr
    assert "takes from 1 s" in run.ctl("inspect", "--for", "0.01", expect=2).stderr
    path.with_suffix(".end").touch()
    assert (run.job.communicate()[0], run.job.returncode) == ("False SIG_DFL\n", 0)
    run.finish()
    assert "has ended" in run.ctl("inspect", expect=2).stderr


def test_another_environment_borrows_memray_and_cannot_import_it(tmp_path, wrap):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    check = (
        "import atexit, pkgutil; atexit.register(lambda: print(pkgutil.find_loader('memray')))\n"
    )
    path, line = plant(tmp_path, "malloc", check)
    run = wrap(tmp_path / "bare/bin/python", path)
    inspection, _ = inspected(run, lambda lines: lines == {line})
    assert inspection.tracers[0].startswith("memray") and not inspection.note
    path.with_suffix(".end").touch()
    assert run.job.communicate()[0] == "None\n"


@pytest.mark.parametrize(
    "python", [p for p in other_pythons() if f"/3.{sys.version_info[1]}." not in p]
)
def test_another_version_of_python_is_traced_with_tracemalloc(tmp_path, wrap, python):
    path, line = plant(tmp_path, "cache")
    inspection, printed = inspected(wrap(python, "-s", path), lambda lines: lines == {line})
    assert inspection.tracers == ("tracemalloc",) and "With memray" in printed
    assert inspection.sites[0].function == "step"


def test_a_job_that_is_killed_in_the_window_still_gives_its_line(tmp_path, wrap):
    die = """
    traced = 0
    def count():
        global traced
        while traced < 40:
            traced += len(sys._current_frames()) > 2 and len(kept) > getattr(count, "seen", 0)
            count.seen = len(kept)
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    threading.Thread(target=count).start()
    """
    path, line = plant(tmp_path, "bytes", die)
    run = wrap(sys.executable, path)
    run.ctl("inspect", "--for", 600, expect=None)
    (event,) = run.finish().inspections.latest
    assert "since the process ended" in event.inspection.note
    assert line in [site.line for site in event.inspection.sites] and run.job.wait() in (-9, 137)


def test_a_pool_s_worker_is_traced_and_can_still_be_replaced(tmp_path, wrap):
    (path := tmp_path / "pool.py").write_text(POOL)
    run = wrap(sys.executable, path, options=("--max-rss", "1G"))
    state = run.until(
        lambda state: any(each.cooperative for each in state.processes.workers.values())
    )
    pid = state.processes.workers[1].pid
    inspection, _ = inspected(run, lambda lines: lines == {4}, "--worker", 1)
    assert (inspection.name, inspection.pid) == ("Worker 1", pid)
    asking = subprocess.Popen(
        [*GPUMON, "ctl", run.path, "inspect", "--worker", "1", "--for", "600"]
    )
    scratch = Path(summary_of(run.folder).socket).parent
    wait_for((scratch / f"inspect-{pid}/log").exists)
    run.ctl("restart-workers")
    asking.wait()
    assert "due to retire" in run.state.inspections.latest[-1].inspection.note
    wait_for(lambda: run.notices("restart"))
    assert ("warning", "worker_kept") not in run.state.findings


def test_a_job_s_timings_from_under_the_tracer_are_not_kept(tmp_path, wrap):
    body = """
    import itertools
    print("began", flush=True)
    for i in itertools.count():
        is_traced = "/capture" in Path("/proc/self/maps").read_text()
        gpumon.record("k", {"i": i}, time_ms=7.0 if is_traced else 1.0)
        time.sleep(0.02)
    """
    run = wrap(sys.executable, write_spec(tmp_path, body))
    printed = wait_for(lambda: run.ctl("inspect", "--for", 1, expect=None).stdout, 150)
    run.until(lambda state: state.trials.winners())
    outcomes = {(each.outcome.status, each.outcome.time_ms) for each in run.events(Trial)}
    assert outcomes == {("ok", 1.0), ("skipped", None)}
    assert "but the tuner does" in " ".join(printed.split())
    (warning,) = (each for each in run.report()["findings"] if each["kind"] == "warning")
    assert "candidate(s) of k under the tracer" in warning["message"]


def test_what_cannot_be_asked_safely_is_refused(tmp_path, wrap):
    idle = "print('began', flush=True); import time; time.sleep(600)"
    own = f"import signal; signal.signal(signal.SIGURG, lambda *_: exit(3)); {idle}"
    woken = f"import os, signal; signal.set_wakeup_fd(os.pipe2(os.O_NONBLOCK)[1]); {idle}"
    for options, why in (
        (["-c", own], "listens for SIGURG"),
        (["-c", woken], "listens for SIGURG"),
        (["-I", "-c", idle], "no probe"),
    ):
        run = wrap(sys.executable, *options)
        (pid,) = (each.pid for each in run.state.processes.alive.values())
        assert why in run.ctl("inspect", "--pid", pid, expect=2).stderr
        assert run.job.poll() is None
    gpumon("attach", pid, "--detach", "--out", tmp_path / "attached")
    assert "gpumon run" in Run(tmp_path / "attached").ctl("inspect", expect=2).stderr


def test_a_worker_that_leaks_is_traced_unasked_and_no_traced_timing_is_kept(tmp_path, start):
    body = """
    def record():
        KEPT.append(b"x" * (1 << 20) + os.urandom(1))

    @gpumon.kernel(space={"i": range(10**5)})
    def k(config, shape, device):
        scratch = bytearray(config["i"] << 12)
        is_traced = "/capture" in Path("/proc/self/maps").read_text()
        record()
        time.sleep(0.1 - time.monotonic() % 0.1)
        return gpumon.Case(lambda: scratch, timer=lambda run: 7.0 if is_traced else 1.0)
    """
    path = write_spec(tmp_path, body)
    run = start(path, "--workers", 1)
    wait_for(lambda: any(each.found.sites for each in run.state.findings.values()), 150)
    began_s, ended_s = (run.events(kind)[0].time_s for kind in (InspectionStarted, Inspected))
    traced = {e.candidate.id for e in run.events(TrialStarted) if began_s < e.time_s < ended_s}
    wait_for(lambda: traced <= {each.candidate.id for each in run.events(Trial)})
    run.ctl("stop")
    trials = run.events(Trial)
    assert len(run.events(TrialStarted)) > len(trials) + 5
    assert len({each.candidate.id for each in trials}) == len(trials)
    assert {each.outcome.time_ms for each in trials} == {1.0}
    (leak,) = (each for each in run.report()["findings"] if each["kind"] == "leak")
    site = leak["where"]["sites"][0]
    assert (site["file"], site["function"], leak["where"]["region"]) == (
        str(path),
        "record",
        "python",
    )
    assert path.read_text().split("\n")[site["line"] - 1].strip().startswith("KEPT.append(b")
    assert f"is allocated at spec.py:{site['line']}, in record()." in leak["message"]


def test_no_candidate_is_blamed_for_what_happens_under_the_tracer(tmp_path, start):
    setup = """
    if "/capture" in Path("/proc/self/maps").read_text():
        note("traced", config["i"])
        os.abort()
    if config["i"] == 2:
        wait_at("go")
    """
    run = start(grid_spec(tmp_path, 8, setup), "--workers", 1)
    wait_for((tmp_path / "go.reached").exists)
    asking = subprocess.Popen([*GPUMON, "ctl", run.path, "inspect", "--worker", "1"])
    run.until(lambda state: state.inspections.running)
    assert "one inspection at a time" in run.ctl("inspect", expect=2).stderr
    (tmp_path / "go").touch()
    run.finish()
    run.assert_each_once(8)
    assert (tmp_path / "traced").read_text() == "3\n" and asking.wait() == 1


def test_a_worker_with_slow_candidates_is_traced_until_three_have_ended(tmp_path):
    order = InspectionOrder(tmp_path, 1, 6, 300)
    script = """if True:
        import sys
        from gpumon.probe.site._gpumon_probe.inspector.window import Window
        window = Window(sys.argv[1], False, rests=True)
        for _ in range(4):
            window.rest()
            window._began_s -= 20
            print(window.is_open)
    """
    printed = subprocess.check_output([sys.executable, "-c", script, order.folder], text=True)
    assert printed.split() == ["True", "True", "True", "False"]
