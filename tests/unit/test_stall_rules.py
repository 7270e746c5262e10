"""The rules for stalls, on scripted jobs, in which an hour costs no time."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GIB, MIB

from gpumon.findings.judge import Judge
from gpumon.findings.kinds import in_hindsight, in_words
from gpumon.findings.lookups import Lookups
from gpumon.protocol import events as p
from gpumon.protocol.inspection import Inspection
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Candidate, Gpu, Job, Outcome, Request
from gpumon.sensors.signs import Activity, ThreadWait
from gpumon.sensors.stacks.frames import StackFrame
from gpumon.sensors.stacks.listing import Stacks

BUSY = Activity(is_busy=True, has_computed=True)
RESULT = Activity(is_busy=True, has_computed=True, written_bytes=40)
BEAT = Activity(read_bytes=900, written_bytes=80, shows_io=True, is_aside=True)
MAIN = 1


class Played:
    """Each tick is one reading. A process's source is its PID, and it is blocked unless told."""

    def __init__(self, restarts=0, timeout_s=None, is_job=True):
        self.time_s, self.printed, self.pids = 0, 0, itertools.count(MAIN)
        self.doing, self.waits, self.frames, self.gpus, self.began_s = {}, {}, {}, {}, {}
        self.stalls, self.ever, self.code, self.sleeps_s = {}, [], {}, {}
        lookups = Lookups(
            command_of="python {}".format,
            busy_s_of=lambda source: self.time_s - self.began_s[source],
            gpu_holders_of=lambda uuid: {str(2 + int(uuid)): GIB},
            meter_of=lambda pid: lambda: self.doing.get(pid, Activity()),
            wait_of=self.wait_of,
            printed_bytes=lambda: self.printed,
            stacks_of=lambda pids, _: Stacks(
                self.frames, f"stack of {pids[0]}", code=self.code, sleeps_s=self.sleeps_s
            ),
        )
        job = Job("x", "x", restarts=restarts) if is_job else None
        limits = Limits(timeout_s=timeout_s)
        self.judge = Judge(Request(None, "", "", limits=limits, job=job), lookups)
        self.start("main")

    def wait_of(self, pid, _):
        kind = self.waits.get(pid, "blocked")
        return ThreadWait("timer", self.time_s) if kind == "polling" else ThreadWait(kind)

    def tell(self, kind, *fields, **more):
        self.judge.apply(kind(self.time_s, *fields, **more))

    def start(self, role, name=None, owner=MAIN):
        pid = next(self.pids)
        owner = None if role == "main" else str(owner)
        self.tell(p.ProcessStarted, str(pid), pid, role, name or role, owner)
        return pid

    def pool(self, count, pool="multiprocessing", cooperative=True):
        pids = [self.start("worker") for _ in range(count)]
        for number, pid in enumerate(pids, 1):
            self.tell(p.WorkerChanged, str(pid), "ready", number, None, pool, cooperative)
        return pids

    def stand_at(self, *threads):
        """Each is a line of source, and the "file:function" of its frames from the innermost."""
        self.frames[MAIN] = []
        for code, *places in threads:
            stack = tuple(
                StackFrame(f"/{n.split(':')[0]}", len(code), n.split(":")[1]) for n in places
            )
            self.frames[MAIN].append(stack)
            self.code[stack[0]] = code

    def begin(self):
        self.began_s[str(MAIN)] = self.time_s
        self.tell(p.TrialStarted, Candidate(0, "k", {}, {"n": 1}), str(MAIN))

    def play(self, seconds, doing=None, prints=False, steps=False):
        self.doing = doing or {}
        for _ in range(seconds // 2):
            self.time_s += 2
            self.printed += prints
            if steps:
                self.tell(p.Step, self.time_s)
            self.tell(p.Sample, {"rss_bytes": {}, **self.gpus})
            self.stalls = {f.series: f for f in self.judge.findings() if f.kind == "stall"}
            self.ever += self.stalls.values()
        return {series: found.level for series, found in self.stalls.items()}

    def show_gpus(self, *percents, used=None, ours=True):
        uuids = [str(n) for n in range(len(percents))]
        self.tell(p.GpusFound, [Gpu(uuid, int(uuid), "Big", 80 * GIB) for uuid in uuids])
        sizes = dict(zip(uuids, used or [20 * GIB] * len(uuids), strict=True))
        self.gpus = {
            "gpu_utilisation_percent": dict(zip(uuids, percents, strict=True)),
            "gpu_used_bytes": sizes,
            "gpu_job_bytes": sizes if ours else dict.fromkeys(uuids, 0),
            "gpu_other_processes": dict.fromkeys(uuids, int(not ours)),
        }

    def says(self, series="Job"):
        return " ".join(in_words(self.stalls[series]))


SIGNS = [
    {"prints": True},
    {"steps": True},
    *({"doing": {MAIN: Activity(**{name: 1})}} for name in ("read_bytes", "written_bytes")),
    *({"doing": {MAIN: Activity(**{name: True})}} for name in ("has_computed", "has_reaped")),
]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(SIGNS), st.integers(0, 56)), max_size=12), st.booleans())
def test_any_sign_between_sleeps_is_life_and_a_deadlock_after_them_is_an_alarm(script, has_pool):
    job = Played()
    job.pool(2 * has_pool)
    for sign, sleep_s in script:
        job.play(2, **sign)
        job.play(sleep_s)
    assert not job.ever
    assert next(filter(None, (job.play(60) for _ in range(40)))) == {"Job": "alarm"}
    assert ("pool" in job.says()) == has_pool and "candidate" not in job.says()


def test_a_deadlock_is_found_in_a_minute_also_after_an_earlier_stall():
    job = Played()
    assert job.play(56) == {} and job.play(8) == {"Job": "alarm"}
    assert job.stalls["Job"].evidence["stacks"] == "stack of 1"
    assert job.play(2, prints=True) == {}
    assert job.play(62) == {"Job": "alarm"}


@pytest.mark.parametrize(
    ("wait", "fresh", "after_printing", "after_steps"),
    [
        ("blocked", "alarm", "alarm", "alarm"),
        ("timer", "note", "note", "note"),
        ("polling", "note", "note", "note"),
        ("network", "note", "note", "note"),
        ("unknown", "note", "alarm", "alarm"),
        ("stream", "note", "note", "note"),
        ("clients", None, None, "alarm"),
        ("terminal", None, None, None),
    ],
)
def test_the_level_depends_on_what_it_waits_for(wait, fresh, after_printing, after_steps):
    for before, level in (({}, fresh), (SIGNS[0], after_printing), (SIGNS[1], after_steps)):
        job = Played()
        job.waits[MAIN] = wait
        job.play(10, **before)
        assert job.play(100).get("Job") == level
        if job.stalls:
            assert " is " not in in_hindsight(job.stalls["Job"], is_live=False).message


@pytest.mark.parametrize("wait", ["timer", "network"])
@pytest.mark.parametrize(
    ("busy_s", "prints", "level"), [(10, False, "note"), (70, False, "alarm"), (10, True, "alarm")]
)
def test_a_job_that_had_worked_becomes_an_alarm_if_it_never_wakes(wait, busy_s, prints, level):
    job = Played()
    job.waits[MAIN] = wait
    job.play(busy_s, {MAIN: BUSY}, prints=prints)
    assert job.play(880) == {"Job": "note"} and job.play(40) == {"Job": level}


@pytest.mark.parametrize(("function", "level"), [("readinto", "note"), ("accept", "alarm")])
def test_a_slow_answer_on_a_socket_with_a_timeout_is_no_deadlock(function, level):
    job = Played()
    job.frames = {job.pool(2)[1]: [(StackFrame("/lib/python3.11/socket.py", 706, function),)]}
    assert job.play(70) == {"Job": level}
    assert ("`python 3`, is waiting on the network" in job.says()) == (level == "note")


def test_a_job_that_has_slept_long_once_may_do_so_again():
    job = Played()
    job.waits[MAIN] = "timer"
    job.play(300)
    job.ever.clear()
    for _ in range(5):
        job.play(10, prints=True)
        job.play(300)
    assert not job.ever and job.play(400) == {"Job": "note"}


@pytest.mark.parametrize(("launcher", "level"), [("polling", "alarm"), ("timer", "note")])
def test_a_launcher_that_only_watches_its_ranks_does_not_excuse_them(launcher, level):
    job = Played()
    job.pool(2, "other", cooperative=False)
    job.waits[MAIN] = launcher
    assert job.play(70) == {"Job": level} and "pool" not in job.says()
    assert job.stalls["Job"].evidence["pid"] == (MAIN if level == "note" else MAIN + 1)


def test_torchrun_s_heartbeat_is_no_sign_of_life():
    job = Played()
    agent = job.start("main", "torchrun")
    job.pool(2, "other", cooperative=False)
    assert job.play(70, {agent: Activity(read_bytes=268, written_bytes=1010)}) == {"Job": "alarm"}


def test_time_in_which_it_was_paused_stopped_or_frozen_does_not_count():
    job = Played()
    job.play(50)
    job.tell(p.StateChanged, "paused")
    job.play(600)
    job.tell(p.StateChanged, "running")
    job.play(50)
    job.play(600, {MAIN: Activity(is_stopped=True)})
    job.play(50)
    job.time_s += 600
    job.tell(p.Stalled, 600)
    job.play(4)
    assert not job.ever and job.play(10) == {"Job": "alarm"}


def test_another_program_s_lines_in_its_log_are_not_its_own():
    assert Played().play(70, {MAIN: Activity(shows_io=True)}, prints=True) == {"Job": "alarm"}


def test_a_stopped_worker_is_no_pause():
    job = Played()
    assert job.play(70, {job.pool(2)[0]: Activity(is_stopped=True)}) == {"Job": "alarm"}


def test_a_heartbeat_hides_the_end_of_the_steps_only_for_a_while():
    job, heartbeat = Played(), {MAIN: Activity(written_bytes=80)}
    assert job.play(2000, heartbeat) == {}
    job.play(10, steps=True)
    assert job.play(800, heartbeat) == {} and job.play(200, heartbeat) == {"Job": "alarm"}


UNTIMED, TIMED = "waiter.acquire()", "gotit = waiter.acquire(True, timeout)"
JOIN = ("if lock.acquire(block, timeout):", "threading.py:_wait", "threading.py:join")
GET = (UNTIMED, "threading.py:wait", "queue.py:get")
AT_A, AT_B = ("with a:", "job.py:f"), ("self.b.acquire()", "job.py:g")


@pytest.mark.parametrize(
    ("thread", "level"),
    [
        ((TIMED, "threading.py:wait", "threading.py:wait"), "note"),
        ((UNTIMED, "threading.py:wait", "threading.py:wait"), "alarm"),
        ((TIMED, "threading.py:wait", "queue.py:get"), "alarm"),  # as a DataLoader polls
    ],
)
def test_a_wait_for_an_event_with_a_timeout_is_a_sleep(thread, level):
    job = Played()
    job.stand_at(thread)
    job.play(10, prints=True)
    assert job.play(70) == {"Job": level}


@pytest.mark.parametrize(
    ("left_s", "others", "level"), [(9000, [], "alarm"), (300, [], "note"), (9000, [GET], "note")]
)
def test_a_sleep_that_will_outlast_all_patience_is_an_alarm_at_once(left_s, others, level):
    job = Played()
    job.stand_at(("time.sleep(pause)", "job.py:f"), *others)
    job.waits[MAIN], job.sleeps_s[MAIN] = "timer", left_s
    job.play(10, prints=True)
    assert job.play(70) == {"Job": level}


def test_a_sleeping_helper_does_not_excuse_a_lock():
    job = Played()
    job.waits[job.start("helper")] = "timer"
    job.stand_at(AT_A)
    assert job.play(70) == {"Job": "alarm"} and "deadlock" in job.says()


@pytest.mark.parametrize(
    ("threads", "soon", "late"),
    [
        ([AT_A], "alarm", "alarm"),
        ([JOIN, AT_A, AT_B], "alarm", "alarm"),
        ([GET], None, "alarm"),
        ([JOIN, AT_A, AT_A], None, None),
        ([(UNTIMED, "threading.py:wait", "futures/_base.py:result")], None, None),
        ([], None, None),
    ],
    ids=["a lock", "two locks", "a queue", "taking turns", "a thread pool", "no Python"],
)
def test_a_thread_s_lines_are_a_heartbeat_unless_threads_do_the_work(threads, soon, late):
    job = Played()
    if threads:
        job.stand_at(*threads)
    job.play(70, {MAIN: BUSY})
    beats = {MAIN: BEAT, job.start("helper", "tee"): Activity(read_bytes=80, written_bytes=160)}
    assert job.play(64, beats, prints=True).get("Job") == soon
    assert job.play(900, beats, prints=True).get("Job") == late
    assert not late or "Only a background thread still" in job.says()


def test_a_heartbeat_hides_no_spinner_and_no_idle_gpu():
    job = Played()
    spinner, _ = job.pool(2)
    job.play(2, {spinner: RESULT})
    assert job.play(70, {MAIN: BEAT, spinner: BUSY}, prints=True) == {"Job": "alarm"}
    job = Played()
    job.show_gpus(0, 99, 99, 99)
    assert job.play(70, {MAIN: BEAT}, prints=True) == {"GPU 0": "alarm"}


@pytest.mark.parametrize(("ours", "stalls"), [(True, {}), (False, {"Job": "alarm"})])
def test_busy_gpus_are_life_if_they_are_the_job_s(ours, stalls):
    job = Played()
    job.show_gpus(*[95] * 7, ours=ours)
    assert job.play(600) == stalls


@pytest.mark.parametrize(("prints", "level"), [(False, "alarm"), (True, "note")])
def test_one_idle_gpu_among_busy_ones_is_named_with_its_rank(prints, level):
    job = Played()
    ranks = job.pool(8, "other", cooperative=False)
    job.show_gpus(*[95] * 8)
    job.play(20, prints=True)
    job.show_gpus(95, 95, 95, 0, 95, 95, 95, 95)
    assert job.play(56, prints=prints) == {} and job.play(8, prints=prints) == {"GPU 3": level}
    assert f"7 of the job's GPUs are busy. Process {ranks[3]} " in job.says("GPU 3")
    assert job.stalls["GPU 3"].evidence["stacks"] == f"stack of {ranks[3]}"
    job.show_gpus(*[95] * 8)
    assert job.play(2) == {}


def test_ranks_that_wait_for_a_checkpoint_raise_no_alarm():
    job = Played()
    job.show_gpus(0, 99, 99, 99)
    assert job.play(200, {MAIN: Activity(written_bytes=200 * MIB)}) == {"GPU 0": "note"}


@pytest.mark.parametrize(
    ("percents", "used"),
    [((0, 95), (400 * MIB, 20 * GIB)), ((95, 0, 0, 0), None), ((None, 95), None), ((0, 20), None)],
    ids=["a stray context", "one at work", "no reading", "none busy"],
)
def test_these_gpus_are_no_stall(percents, used):
    job = Played()
    job.show_gpus(*percents, used=used)
    assert job.play(600) == {}


@pytest.mark.parametrize("count", [1, 4])
def test_a_worker_that_spins_while_the_job_waits_is_named(count):
    job = Played()
    workers = job.pool(count)
    job.play(10, dict.fromkeys(workers, RESULT))
    spin = {workers[-1]: BUSY}
    assert job.play(58, spin) == {} and job.play(6, spin) == {"Job": "alarm"}
    assert f"Worker {count} (PID {workers[-1]}) has been busy" in job.says()
    assert job.stalls["Job"].evidence["stacks"] == f"stack of {workers[-1]}"
    assert job.play(2, {workers[-1]: RESULT}) == {}


def test_a_spinner_that_is_starved_now_and_then_is_still_found():
    job = Played()
    spinner, _ = job.pool(2)
    job.play(2, {spinner: RESULT})
    for _ in range(18):
        job.play(2, {spinner: BUSY})
        job.play(2)
    assert "Worker 1" in job.says()


def test_a_long_last_task_has_patience_by_its_siblings():
    job = Played()
    workers = job.pool(4)
    job.play(30, dict.fromkeys(workers, BUSY))
    job.play(2, dict.fromkeys(workers, RESULT))
    last = {workers[0]: BUSY}
    assert job.play(280, last) == {} and job.play(60, last) == {"Job": "alarm"}


def test_two_long_tasks_in_a_small_pool_are_only_a_note():
    job = Played()
    workers = job.pool(4)
    job.play(4, dict.fromkeys(workers, RESULT))
    assert job.play(100, dict.fromkeys(workers[:2], BUSY)) == {"Job": "note"}


@pytest.mark.parametrize("busy", [[2, 3, 4], [MAIN, 2], [MAIN]], ids=str)
def test_long_work_that_is_not_one_worker_s_is_no_stall(busy):
    job = Played()
    job.play(4, dict.fromkeys(job.pool(4), RESULT))
    assert job.play(2000, dict.fromkeys(busy, BUSY)) == {}


@pytest.mark.parametrize(
    ("frame", "count", "level"),
    [
        (StackFrame("/torch/utils/data/_utils/worker.py", 1, "_worker_loop"), 1, "alarm"),
        (StackFrame("/train.py", 1, "worker"), 2, None),
        (None, 2, "note"),
        (None, 1, None),
    ],
)
def test_only_its_stack_shows_that_an_unprobed_child_is_a_pool_s(frame, count, level):
    job = Played()
    child = job.pool(count, "fork", cooperative=False)[0]
    job.frames = {child: [(frame,)]} if frame else {}
    job.play(4, {child: RESULT})
    assert job.play(100, {child: BUSY}).get("Job") == level


def test_a_busy_compiler_is_never_idle_and_an_alarm_only_late():
    job = Played()
    compiling = {job.start("compiler", "cc1plus"): BUSY}
    assert job.play(2000, compiling) == {}  # a build
    job = Played()
    job.pool(2)
    compiling = {job.start("compiler", "ptxas"): BUSY}
    assert job.play(280, compiling) == {} and job.play(60, compiling) == {"Job": "note"}
    assert job.play(600, compiling) == {"Job": "alarm"} and "idle" not in job.says()


def test_a_worker_that_the_tracer_slows_has_not_stalled():
    job = Played(is_job=False)
    job.begin()
    job.tell(p.InspectionStarted, MAIN, "Worker 1", 6)
    assert job.play(70) == {}
    job.tell(p.Inspected, Inspection(MAIN, "Worker 1"))
    assert "k" in job.play(70)


def test_a_candidate_whose_compilers_are_too_brief_to_be_seen_is_busy():
    job = Played()
    job.begin()
    assert job.play(70, {MAIN: Activity(is_busy=True, has_reaped=True)}) == {"k": "note"}
    assert "It is busy." in job.says("k")
    assert job.play(40) == {"k": "alarm"} and "It is idle." in job.says("k")


@pytest.mark.parametrize(
    ("options", "level", "advice"),
    [
        ({"is_job": False, "timeout_s": 120}, "note", "The timeout ends it"),
        ({"is_job": False}, "alarm", "With --timeout, it"),
        ({"timeout_s": 120, "restarts": 2}, "note", "The timeout ends it"),
        ({"timeout_s": 120, "restarts": 1}, "alarm", "Every restart has been spent"),
        ({"timeout_s": 120}, "alarm", "only with --restarts"),
    ],
)
def test_a_hung_candidate_is_an_alarm_unless_a_timeout_will_end_it(options, level, advice):
    job = Played(**options)
    job.begin()
    job.tell(p.Trial, Candidate(0, "k", {}, {}), Outcome("ok"), "measured", str(MAIN), MAIN)
    job.tell(p.JobEnded, 1, True)
    job.begin()
    assert job.play(70) == {"k": level} and advice in job.says("k")


@pytest.mark.parametrize(
    ("orphans", "remains", "parent", "level"),
    [
        (2, "unknown", Activity(), "alarm"),
        (0, "parent", Activity(), "alarm"),
        (0, "unknown", Activity(), "alarm"),
        (2, "unknown", BUSY, "note"),
        (0, "unknown", BUSY, None),
    ],
)
def test_the_death_of_a_sidecar_is_told_promptly(orphans, remains, parent, level):
    job = Played()
    sidecar = job.start("helper", "compile pool")
    job.pool(orphans, "inductor")
    job.play(10, {MAIN: BUSY})
    job.tell(p.ProcessEnded, str(sidecar))
    job.waits[sidecar] = remains
    assert (
        job.play(8 if orphans or remains == "parent" else 16, {MAIN: parent}).get("Compile pool")
        == level
    )
    assert "Job" not in job.play(100, {MAIN: parent})
    job.start("helper", "compile pool")
    assert job.play(2) == {}
