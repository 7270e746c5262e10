"""Whatever a job does while it is traced, it does as it would untraced."""

import asyncio
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from probe_support import other_pythons, probe_fixture  # noqa: F401
from support import wait_for

from gpumon.backend import doorbell
from gpumon.backend.inspection_order import InspectionOrder
from gpumon.errors import GpumonError
from gpumon.probe import READING_SCRIPT
from gpumon.sensors.processes import read_process

DURING = {
    "fork": """
        import _tracemalloc, threading
        if not (pid := os.fork()):
            is_clean = not hasattr(threading.Thread, "_name") and not _tracemalloc.is_tracing()
            os._exit(5 * is_clean)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """,
    "a pool and threads": """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
        print(*ThreadPoolExecutor(3).map(abs, [-3, -4]))
    """,
    "exec": "os.execv('/bin/sh', ['sh', '-c', 'kill -URG $$; echo next'])",
    "exit": "import threading as t; print(t.current_thread() is t.main_thread()); sys.exit()",
    "tracemalloc": """
        start(1)
        kept = bytes(10**6)
        wait_at("later")
        import tracemalloc
        print(tracemalloc.get_traceback_limit(), 10**6 < tracemalloc.get_traced_memory()[0])
    """,
    "a profiler": """
        profile = cProfile.Profile()
        profile.enable()
        wait_at("later")
        divmod(1, 1)
        profile.disable()
        print(any("divmod" in str(each.code) for each in profile.getstats()))
    """,
    "closing every file": """
        import threading
        os.closerange(3, 999)
        files = [open(f"own{n}", "w") for n in range(20)]
        wait_at("later")
        print([os.fstat(each.fileno()).st_size for each in files], len(threading.enumerate()))
        for each in files:
            each.close()
    """,
    "a signal": """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigwait([signal.SIGTERM]).name)
    """,
    "memray": """
        import memray
        with memray.Tracker(f"own{os.getpid()}.bin", trace_python_allocators=True):
            wait_at("later")
            kept = bytes(10**7)
        print(memray.FileReader(f"own{os.getpid()}.bin").metadata.peak_memory > 10**7)
    """,
}
BEFORE = {
    "tracemalloc": ("start(3)", "import tracemalloc; print(tracemalloc.get_traceback_limit())"),
    "memray": (
        "import memray; own = memray.Tracker(f'own{os.getpid()}.bin'); own.__enter__()",
        "own.__exit__(None, None, None); print('whole')",
    ),
    "a profiler": ("sys.setprofile(lambda *_: None)", "print(sys.getprofile() is not None)"),
}
NEWEST = other_pythons()[-1:]
CASES = [
    *(pytest.param("", code, sys.executable, id=name) for name, code in DURING.items()),
    *(pytest.param("", DURING[n], p, id=f"{n}, newest") for p in NEWEST for n in list(DURING)[:5]),
    *(
        pytest.param(first, f"wait_at('later'); {last}", sys.executable, id=f"{name}, before")
        for name, (first, last) in BEFORE.items()
    ),
]


@pytest.mark.parametrize(("before", "during", "python"), CASES)
def test_the_job_prints_what_it_would_untraced(probe, tmp_path, before, during, python):
    script = f"import cProfile\nfrom _tracemalloc import start\n{before}\nwait_at('open')\n"
    script += textwrap.dedent(during)
    options = {"python": python, "PYTHONWARNINGS": "error"}
    for gate in ("open", "later"):
        probe.release(gate)
    plain = probe.run(script, GPUMON_PROBE="", **options)
    for name in ("open", "later", "open.reached", "later.reached"):
        (tmp_path / name).unlink(missing_ok=True)

    job = probe.start(script, **options)
    probe.until(lambda: probe.reached("open"))
    order = InspectionOrder(probe.folder, job.pid, 600, 600)
    while not order.has_begun:
        asyncio.run(doorbell.ring(job.pid, read_process(job.pid).start_ticks))
    wait_for(lambda: '"span"' in (order.folder / "log").read_text())
    probe.release("open")
    if "later" in during:  # the window ends while the job's own tool is on
        probe.until(lambda: probe.reached("later"))
        order.withdraw()
        wait_for(lambda: order.is_done)
        probe.release("later")
    assert (probe.finish(job), probe.errors) == (plain, "") and plain
    if "ThreadPool" in during:
        assert '"cut_short": "the process ended"' in (order.folder / "log").read_text()


@pytest.mark.parametrize("python", [*Path.home().glob(".pyenv/versions/3.12.[0-5]/bin/python")])
def test_a_census_and_tracemalloc_step_around_faults_of_python(python):
    code = """
        import asyncio, ctypes, gc, _tracemalloc
        from _gpumon_probe.inspector import census, tracers
        async def main():
            return await asyncio.gather(*(asyncio.sleep(0.001, n) for n in range(9)))
        for _ in range(3):
            assert asyncio.run(main()) == [*range(9)] and census.take()
            gc.collect()
        tracers.Tracemalloc().start()
        ctypes.pythonapi.PyMem_RawMalloc(10**7)
        assert 0 < _tracemalloc.get_traced_memory()[1] < 10**7
    """
    site = READING_SCRIPT.with_name("site")
    subprocess.run([python, "-c", textwrap.dedent(code)], cwd=site, check=True, timeout=120)


def test_a_sleep_in_native_code_is_not_cut_short(monkeypatch):
    monkeypatch.setattr(doorbell, "_PATIENCE_S", 0.3)
    code = "import ctypes, signal; signal.signal(23, print); ctypes.CDLL(None).sleep(600)"
    with subprocess.Popen([sys.executable, "-c", code]) as job:
        try:
            wait_for(lambda: "nanosleep" in Path(f"/proc/{job.pid}/wchan").read_text())
            with pytest.raises(GpumonError, match="sleeping in native code"):
                asyncio.run(doorbell.ring(job.pid, read_process(job.pid).start_ticks))
            assert job.poll() is None
        finally:
            job.kill()


THREADS_END_MEANWHILE = """
import _thread, importlib.util, json, os, sys, time
from gpumon.probe.site._gpumon_probe.inspector import census, window

def hear(event, arguments):  # as filelock's, but for long enough to lose the GIL
    began = time.thread_time()
    while event == "sys.setprofile" and time.thread_time() < began + 0.012:
        pass

def live_briefly():
    time.sleep(0.004)
    _thread.start_new_thread(live_briefly, ())

sys.addaudithook(hear)
census.take, interval = dict, sys.getswitchinterval()
memray = os.path.dirname(importlib.util.find_spec("memray").origin)
_thread.start_new_thread(live_briefly, ())
for folder in "abcd":
    os.mkdir(folder)
    order = {"for_s": 9, "at_most_s": 9, "max_bytes": 1 << 30, "memray": memray, "is_native": False}
    with open(f"{folder}/order", "w") as file:
        json.dump(order, file)
    opened = window.Window(folder, False, rests=True)
    _thread.start_new_thread(opened.watch, ())
    opened.close(None)
    assert '"tracers": ["memray' in open(f"{folder}/log").read()
os._exit(sys.getswitchinterval() != interval)
"""


def test_threads_may_end_while_memray_starts_and_stops():
    poisoning = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    command = [sys.executable, "-c", THREADS_END_MEANWHILE]
    assert subprocess.run(command, env=os.environ | poisoning).returncode == 0
