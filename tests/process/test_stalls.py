"""Stalls, stacks and warm-up in real processes. The rules: tests/unit/test_stall_rules.py."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from probe_support import Listener, every_python
from support import GPUMON, Run, gpumon, grid_spec, reached, wait_for

from gpumon.protocol.events import Output, WarmedUp
from gpumon.sensors.activity import ActivityMeter, read_deadline_address, read_wait
from gpumon.sensors.memory_files import open_each
from gpumon.sensors.processes import read_process
from gpumon.sensors.stacks.frames import StackFrame, read_stacks
from gpumon.sensors.stacks.listing import MAX_CHARACTERS, list_stacks
from gpumon.sensors.stacks.runtime import Memory
from gpumon.sensors.starvation import OwnTime

IMPORTS = "import ctypes, os, select, signal, socket, subprocess, sys, threading, time\n"
READY = "open('job.reached', 'w').write(str(os.getpid()))\n"


@pytest.fixture
def launch():
    started = []

    def start(code, *prefix, python=sys.executable, name="job.py", **options):
        Path(name).write_text(IMPORTS + textwrap.dedent(code))
        options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
        started.append(subprocess.Popen([*prefix, python, name], **options))
        return started[-1]

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def stacks_of(pid):
    ((_, descriptor),) = open_each([(pid, read_process(pid).start_ticks)])
    try:
        return read_stacks(pid, descriptor)
    finally:
        os.close(descriptor)


@every_python
def test_stacks_are_those_that_python_itself_gives(launch, python):
    code = f"""
def 待つ(lock):
    x = [
        1, {chr(10) * 300}
    ]
    for _ in x:
        lock.acquire()
def générer(lock):
    yield sorted([lock], key=待つ)
lock = threading.Lock()
lock.acquire()
thread = threading.Thread(target=lambda: list(générer(lock)))
thread.start()
while sys._current_frames()[thread.ident].f_lineno != 308: time.sleep(0.01)
frame, own = sys._current_frames()[thread.ident], []
while frame:
    own.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
    frame = frame.f_back
print(ascii(own), flush=True)
ctypes.PyDLL(None).sleep(600)  # with the GIL
"""
    job = launch(code, python=python, name="jöb.py", stdout=subprocess.PIPE)
    expected = tuple(eval(job.stdout.readline()))
    main, thread = wait_for(lambda: (each := stacks_of(job.pid))[0][0].line == 321 and each)
    assert thread == expected and [frame.function for frame in main] == ["<module>"]


def test_reading_stacks_that_keep_changing_fails_nothing_and_harms_nothing(launch):
    code = f"""
def dive(n):
    return n and eval("dive(n - 1)")
{READY}
while not os.path.exists("gate"):
    threads = [threading.Thread(target=dive, args=(50,)) for _ in range(4)]
    [each.start() for each in threads], [each.join() for each in threads]
"""
    job = launch(code)
    reached(".", "job")
    found = [stacks_of(job.pid) for _ in range(100)]
    Path("gate").touch()
    assert any(found) and job.wait() == 0


@pytest.mark.skipif(sys.version_info < (3, 11), reason="time.sleep is a select")
def test_the_end_of_a_sleep_can_be_read(launch):
    code = "print(time.monotonic() + 7200, flush=True); time.sleep(7200)"
    job = launch(code, stdout=subprocess.PIPE)
    least_s = float(job.stdout.readline())
    address = wait_for(lambda: read_deadline_address(job.pid))
    with Path(f"/proc/{job.pid}/mem").open("rb") as memory:
        assert least_s - 1 <= Memory(memory.fileno()).number(address) <= time.monotonic() + 7200


def test_another_program_and_a_reused_pid_have_no_stacks():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert stacks_of(other.pid) == []
        assert not list(open_each([(other.pid, read_process(other.pid).start_ticks + 1)]))


def test_a_listing_is_bounded_and_keeps_the_job_s_own_frames():
    library = [StackFrame("/lib/python3.11/" + "x" * 999, n, "call") for n in range(200)]
    by_pid = {pid: [(*library, StackFrame("job.py", pid, "own"), *library)] for pid in range(1, 99)}
    text = list_stacks(by_pid, str)
    assert len(text) < MAX_CHARACTERS + 99 and "line 1 in own" in text and "left out" in text


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("time.sleep(600)", "timer"),
        ("import asyncio; asyncio.run(asyncio.sleep(600))", "timer"),
        ("threading.Event().wait()", "blocked"),
        ("os.read(os.pipe()[0], 1)", "blocked"),
        ("os.system('sleep 600')", "blocked"),
        ("os.write(2, bytes(1 << 20))", "stream"),
        ("input()", "terminal"),
        ("import readline; input()", "terminal"),
        ("port.accept()", "clients"),
        ("select.select([port], [], [])", "clients"),
        ("socket.create_connection(port.getsockname()).recv(1)", "network"),
        ("os._exit(0)", "parent"),
    ],
)
def test_what_a_process_waits_for(launch, code, kind):
    ours, theirs = pty.openpty()
    before = "os.close(os.open(os.ttyname(0), os.O_RDWR))\n"  # which makes it its own terminal
    before += "port = socket.create_server(('127.0.0.1', 0))\n" * (kind in ("clients", "network"))
    job = launch(before + READY + code, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE)
    reached(".", "job")
    wait_for(lambda: read_wait(job.pid, job.pid).kind == kind)
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("work", "sign"),
    [
        ("sum(range(500_000))", "has_computed"),
        ("t = threading.Thread(target=sum, args=[range(500_000)]); t.start()", "has_computed"),
        ("subprocess.run('true')", "has_reaped"),
        ("print(flush=True)", "written_bytes"),
        ("open(__file__).read()", "read_bytes"),
        ("threading.Thread(target=os.write, args=[1, b'x']).start()", "is_aside"),
    ],
)
def test_a_little_work_between_sleeps_shows(launch, work, sign):
    job = launch(f"{READY}while True:\n time.sleep(0.2)\n {work}", stdout=subprocess.DEVNULL)
    meter = ActivityMeter(reached(".", "job"))
    meter.read(), meter.read()
    wait_for(lambda: getattr(meter.read(), sign), pause=lambda _: time.sleep(1))
    job.send_signal(signal.SIGSTOP)
    wait_for(lambda: meter.read().is_stopped)


def test_polling_is_no_work(launch):
    launch(f"{READY}while not os.path.exists('gate'): time.sleep(0.005)")
    pid = reached(".", "job")
    meter = ActivityMeter(pid)
    meter.read(), meter.read()
    for wakes in (400, 800):
        wait_for(lambda wakes=wakes: read_wait(pid, pid).wakes > wakes)
        assert not meter.read().has_computed


def test_a_process_that_gets_no_cpu_is_not_taken_to_hang(launch):
    def one_core(policy):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        os.sched_setscheduler(0, policy, os.sched_param(0))

    asleep = launch(READY + "time.sleep(600)", name="asleep.py")
    reached(".", "job")
    spin = ["sh", "-c", "while :; do :; done"]
    with (
        subprocess.Popen(spin, preexec_fn=lambda: one_core(os.SCHED_OTHER)) as hog,
        subprocess.Popen(spin, preexec_fn=lambda: one_core(os.SCHED_IDLE)) as starved,
    ):
        try:
            hung_s, starved_s = OwnTime(asleep.pid), OwnTime(starved.pid)
            wait_for(lambda: max(starved_s.check(), hung_s.check()) > 2)
        finally:
            hog.kill(), starved.kill()
    assert starved_s.seconds < 0.5


def test_stalls_of_real_jobs_carry_stacks_and_leave_the_jobs_unharmed(launch):
    """They run side by side, since each takes a minute. All have one file as their stderr."""
    jobs = {
        "deadlock": """
            exec(compile("def wait_here(): os.read(os.open('fifo', os.O_RDWR), 1)",
                os.environ["MY_TOKEN"], "exec"))
            signal.signal(signal.SIGURG, print)
            wait_here()
            print("done")
            """,
        "spinner": """
            import multiprocessing
            def spin_here(n):
                while n == 5 and not os.path.exists("gate"):
                    sum(range(400_000)), time.sleep(0.2)
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(spin_here, range(8), chunksize=1)
            print("done")
            """,
        "healthy": """
            while not os.path.exists("gate"):
                print("done", file=sys.stderr), time.sleep(3)
            print("done")
            """,
    }
    os.mkfifo("fifo")
    options = {"stdout": subprocess.PIPE, "env": {**os.environ, "MY_TOKEN": "hunter2hunter2"}}
    wrap = [*GPUMON, "run", "--on-alert", "echo $GPUMON_KIND >> alerts", "--out"]
    running = {
        name: launch(code, *wrap, name, "--", name=f"{name}.py", **options)
        for name, code in jobs.items()
    }
    wait_for(lambda: Path("alerts").exists() and Path("alerts").read_text() == "stall\n" * 2, 200)
    Path("gate").touch()
    Path("fifo").write_text("x")
    for job in running.values():
        assert (job.stdout.read(), job.wait()) == (b"done\n", 0)
    assert not Run("healthy").finish().findings
    for name, place in (("deadlock", '"***", line 1 in wait_here'), ("spinner", "in spin_here")):
        (stall,) = Run(name).report()["findings"]
        assert stall["level"] == "alarm" and place in gpumon("report", name).stdout
        assert stall["evidence"]["stacks"].startswith(f"Process {stall['evidence']['pid']},")


def test_a_sweep_s_stall_carries_its_worker_s_stack(tmp_path, start):
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--timeout", 8)
    state = run.until(lambda s: any(f.found.evidence.get("stacks") for f in s.findings.values()))
    found = state.findings["stall", "k"].found
    assert found.level == "note" and "in wait_at\n" in found.evidence["stacks"]
    assert "gpumon/worker" not in found.evidence["stacks"]


def test_warm_up_ends_after_the_last_import(launch):
    for number in range(12):
        Path(f"slow{number}.py").write_text("import time; time.sleep(0.25)")
    code = f"""
{"; ".join(f"import slow{number}" for number in range(12))}
print("imported", flush=True)
{READY}
while not os.path.exists("gate"):
    try: import missing
    except ImportError: time.sleep(0.05)
"""
    job = launch(code, *GPUMON, "run", "--out", "run", "--", stdout=subprocess.DEVNULL)
    reached(".", "job")
    run = Run("run")
    (printed,) = wait_for(lambda: run.events(Output))
    warmed = wait_for(lambda: run.events(WarmedUp))
    Path("gate").touch()
    assert job.wait() == 0 and warmed[0].source == printed.source
    assert warmed[0].time_s > printed.time_s - 1


def test_imports_during_an_inspection_are_no_warm_up(tmp_path):
    probe = Listener(tmp_path)
    probe.run("""
        import os, sys
        from _gpumon_probe import channel, doorbell
        channel.send("mark")
        for until_s in (-1.0, float("inf")):
            doorbell._inspected_until_s[os.getpid()] = until_s
            sys.meta_path[0]._tell_at_s = sys.meta_path[0]._modules = 0
            sys.meta_path[0].find_spec("anything")
            channel.send("mark")
    """)
    probe.close()
    told = [each["type"] for each in probe.messages]
    assert told[told.index("mark") :] == ["mark", "warming", "mark", "mark"]


def test_only_the_first_runs_of_torch_compile_are_warm_up(tmp_path):
    pytest.importorskip("torch")
    probe = Listener(tmp_path)
    printed = probe.run("""
        import torch
        for n in range(3):
            print(int(torch.compile(eval(f"lambda x: x + {n}"), backend="eager")(torch.ones(1))))
    """)
    probe.close()
    told = [each["is_compiling"] for each in probe.messages if "is_compiling" in each]
    assert printed.split() == ["1", "2", "3"] and told == [True, False] * 2
