"""Findings from made-up event streams, in which an hour costs no time."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support import GIB, MIB

from gpumon.findings.fitting import fitting_cap
from gpumon.findings.judge import Judge
from gpumon.findings.kinds import in_words, matters
from gpumon.findings.lookups import Lookups
from gpumon.protocol import events as p
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Candidate, Footprint, Gpu, Job, Outcome, Request
from gpumon.state.causes import Causes
from gpumon.state.findings import Finding

LIMIT = 64 * GIB


class Script:
    """A run with a backend and some workers, a second at a time."""

    def __init__(self, workers=1, job=None, **limits):
        self.judge = Judge(
            Request(None, "", "", limits=Limits(workers, **limits), job=job),
            Lookups("cc {}".format, self.busy_s),
        )
        self.time_s, self.serials, self.rss, self.seats = 0, itertools.count(), {}, {}
        self.ever = {}
        self.backend = self.start("backend", 30 * MIB)
        self.apply(p.Planned(0, "k", "k", "cuda", "", "measured", ["k"], 10**9, True, {}))
        self.apply(p.GpusFound(0, [Gpu("G", 0, "Big", 80 * GIB)]))
        for number in range(1, workers + 1):
            self.seat(number)

    def busy_s(self, source):
        return self.time_s - self.judge.current.processes.alive[source].doing.time_s

    def apply(self, event):
        self.judge.apply(event)

    def start(self, role, size, name=None, owner=None):
        serial = next(self.serials)
        self.apply(
            p.ProcessStarted(self.time_s, f"p{serial}", 100 + serial, role, name or role, owner)
        )
        self.rss[f"p{serial}"] = size
        return f"p{serial}"

    def seat(self, number):
        if old := self.seats.get(number):
            self.apply(p.ProcessEnded(self.time_s, old))
            del self.rss[old]
        self.seats[number] = source = self.start("worker", 300 * MIB)
        self.apply(p.WorkerChanged(self.time_s, source, "ready", number, "G"))

    def begin(self, number):
        source = self.seats[number]
        self.apply(
            p.TrialStarted(self.time_s, Candidate(0, "k", {}, {"n": 1}), source, self.rss[source])
        )

    def trial(self, number, left, shape=None, **footprint):
        source = self.seats[number]
        if not self.judge.current.processes.alive[source].doing:
            self.begin(number)
        self.rss[source] += left
        outcome = Outcome("ok", 1, footprint=Footprint(left, max(0, left), **footprint))
        candidate = Candidate(0, "k", shape or {}, {})
        self.apply(
            p.Trial(
                self.time_s,
                candidate,
                outcome,
                "measured",
                source,
                1,
                number,
                "G",
                self.rss[source],
            )
        )

    def tick(self, cpu=None, **more):
        self.time_s += 1
        total = sum(self.rss.values())
        values = {
            "rss_bytes": dict(self.rss),
            "cpu_percent": cpu or {},
            "pss_bytes": {"job": total},
            "limit_bytes": {"host": LIMIT},
            "available_bytes": {"host": LIMIT - total},
        }
        self.apply(p.Sample(self.time_s, values))
        if more:
            owner = f"{self.seats[1]}@G"
            by_key = {m: {"G" if m.startswith("gpu") else owner: v} for m, v in more.items()}
            self.apply(p.Sample(self.time_s, by_key))
        self.judge.news()
        self.found = {(each.kind, each.series): each for each in self.judge.findings()}
        self.ever |= self.found


def test_a_leaking_worker_is_named_with_its_rate_forecast_and_remedy():
    run = Script(workers=4)
    for _ in range(600):
        for number in run.seats:
            run.trial(number, MIB * (number == 3))
        run.tick()
    assert list(run.ever) == [("leak", "Workers")]
    found = run.found["leak", "Workers"]
    assert in_words(found).message.startswith(
        "Worker 3 is growing by 3.52 GiB an hour (1 MiB a trial),"
    )
    forecast, left_s = found.forecast, (LIMIT - sum(run.rss.values())) / MIB
    assert forecast.reached_in_s(forecast.bytes_per_s) == pytest.approx(left_s, rel=0.05)
    assert forecast.low_bytes_per_s <= MIB <= forecast.high_bytes_per_s
    assert (found.remedy.restart, found.remedy.worker, found.remedy.workers) == (True, 3, 4)
    assert LIMIT / 2 < 4 * found.remedy.max_rss_bytes < 0.75 * LIMIT
    for _ in range(300):
        run.tick()
    assert not run.found


def test_bytes_a_trial_do_not_move_when_trials_speed_up():
    run = Script()
    for step in range(400):
        for _ in range(1 if step < 250 else 3):
            run.trial(1, MIB)
        run.tick()
    assert run.found["leak", "Workers"].bytes_per_trial == MIB


def test_a_parent_s_leak_is_judged_apart_and_no_restart_is_offered():
    run = Script(max_tasks=16)
    for step in range(1, 900):
        run.trial(1, 0)
        run.rss[run.backend] += 2 * MIB
        if step % 16 == 0:
            run.seat(1)
        run.tick()
    assert list(run.ever) == [("leak", "Backend")]
    found = run.found["leak", "Backend"]
    assert "cannot cure" in in_words(found).advice and found.remedy is None
    assert found.bytes_per_trial == pytest.approx(2 * MIB, rel=0.05)


@pytest.mark.parametrize(
    ("growth", "bytes_per_trial"),
    [
        (lambda age: 2 * MIB + 50 * MIB * (age == 0), 2 * MIB),
        (lambda age: 40 * MIB >> age, None),
        (lambda age: 50 * MIB * (age == 0), None),
        (lambda age: 20 * MIB * (-1) ** age, None),
    ],
    ids=["leak", "filling cache", "warm-up", "noise"],
)
def test_short_lives_are_pooled(growth, bytes_per_trial):
    run = Script(max_tasks=8)
    run.judge.apply(p.CapMeasured(0, "max_tasks"))
    run.judge.apply(p.Notice(0, "restart", "Worker 1 restarted.", code="max_tasks"))
    for _ in range(20):
        for age in range(8):
            run.trial(1, growth(age))
            run.tick()
        run.seat(1)
    assert [each.bytes_per_trial for each in run.ever.values()] == [bytes_per_trial] * bool(
        bytes_per_trial
    )
    for found in run.found.values():
        assert (
            found.forecast is None and "Recycling after 8 tasks holds it" in in_words(found).advice
        )


def test_processes_that_pile_up_are_a_leak_of_the_total():
    run = Script()
    for step in range(600):
        if step % 5 == 0:
            run.start("compiler", 20 * MIB, owner=run.seats[1])
        run.tick()
    assert list(run.ever) == [("leak", "Total")]
    assert run.found["leak", "Total"].bytes_per_s == pytest.approx(4 * MIB, rel=0.1)


@pytest.mark.parametrize(
    ("grows", "kind", "words"),
    [
        (("allocated", "active", "reserved", "gpu_job", "gpu_used"), "leak", "Live tensors"),
        (("active", "reserved", "gpu_job", "gpu_used"), "allocator_gap", "record_stream"),
        (("reserved", "gpu_job", "gpu_used"), "leak", "empty_cache"),
        (("gpu_job", "gpu_used"), "leak", "outside PyTorch's allocator"),
        (("gpu_used",), "leak", "not listed under this job"),
    ],
)
def test_a_gpu_s_growth_is_traced_to_its_band(grows, kind, words):
    run = Script()
    for step in range(300):
        names = ("allocated", "active", "reserved", "gpu_job", "gpu_used")
        run.tick(**{f"{name}_bytes": 2 * GIB + step * 10 * MIB * (name in grows) for name in names})
    assert list(run.ever) == [(kind, "GPU 0")]
    found = run.found[kind, "GPU 0"]
    assert words in in_words(found).advice
    assert found.pid == (101 if kind == "leak" and len(grows) > 1 else None)
    assert found.bytes_per_s == pytest.approx(10 * MIB, rel=0.05)
    assert found.forecast.reached_in_s(found.bytes_per_s) == pytest.approx(7690, rel=0.05)


def test_tensors_are_never_called_outside_however_late_their_own_verdict_comes():
    run = Script()
    for step in range(120):
        held = 2 * GIB + step * 10 * MIB
        names = ("allocated", "active", "reserved") if step >= 12 else ()
        run.tick(
            gpu_job_bytes=held + GIB,
            gpu_used_bytes=held + GIB,
            **{f"{n}_bytes": held for n in names},
        )
        assert not any("outside" in in_words(found).advice for found in run.found.values())
    assert "Live tensors" in in_words(run.found["leak", "GPU 0"]).advice


def test_inputs_that_are_kept_for_each_shape_are_no_leak():
    run = Script()
    for step in range(40):
        run.trial(1, 0, {"n": step // 4}, gpu_left_bytes=4 * GIB * (step % 4 == 0), first=not step)
        run.tick()
    assert not run.ever


def test_a_leak_so_large_that_workers_last_two_trials_is_named():
    run = Script()
    for step in range(4):
        run.trial(1, 0, gpu_left_bytes=30 * GIB, first=step % 2 == 0)
        run.tick()
        if step == 1:
            run.seat(1)
    assert in_words(run.found["leak", "GPU 0"]).message.startswith("Worker 1 leaks")


def test_a_gpu_leak_ends_with_its_process_and_is_never_left_nameless():
    run = Script()
    for step in range(100):
        names = ("allocated", "active", "reserved", "gpu_job", "gpu_used")
        run.tick(**{f"{name}_bytes": 2 * GIB + step * 10 * MIB for name in names})
    assert run.found["leak", "GPU 0"].pid == 101
    run.seat(1)
    run.tick()
    assert not run.found


def test_a_small_gap_does_not_hide_a_large_leak():
    run = Script()
    for step in range(300):
        small, large = GIB + step * MIB, 2 * GIB + step * 100 * MIB
        run.tick(
            allocated_bytes=GIB,
            active_bytes=small,
            reserved_bytes=small,
            gpu_job_bytes=large,
            gpu_used_bytes=large,
        )
    assert run.found["leak", "GPU 0"].forecast and not run.found["allocator_gap", "GPU 0"].forecast


def test_tensors_that_short_lived_workers_leave_are_pooled():
    run = Script(max_tasks=6)
    for step in range(1, 60):
        run.trial(1, 0, gpu_left_bytes=64 * MIB)
        run.tick()
        if step % 6 == 0:
            run.seat(1)
    assert run.found["leak", "GPU 0"].bytes_per_trial == 64 * MIB


def test_a_leak_s_rate_holds_through_the_finals():
    run = Script()
    run.apply(replace(run.judge.current.plan, total=40))
    for step in range(400):
        if step < 40:
            run.trial(1, 0, gpu_left_bytes=GIB)
        run.tick()
    assert run.found["leak", "GPU 0"].bytes_per_s == pytest.approx(GIB, rel=0.05)


def test_fragmentation_must_last_and_is_withdrawn():
    run, sizes = Script(), {"allocated_bytes": GIB, "active_bytes": GIB, "reserved_bytes": 4 * GIB}
    seen = []
    for split in (2, 0, *[2] * 6, 0):
        run.tick(**sizes, inactive_split_bytes=split * GIB)
        seen.append(bool(run.found))
    assert seen == [False] * 7 + [True, False]


def test_a_stalled_runaway_compile_names_its_process():
    run = Script(timeout_s=300)
    for _ in range(10):
        run.trial(1, MIB)
    run.begin(1)
    child = run.start("compiler", 100 * MIB, "ptxas", owner=run.seats[1])
    for _ in range(29):
        run.tick({child: 100})
    assert not run.ever
    run.rss[child] = 2 * GIB
    run.tick({child: 100})
    assert "Its child 102, `cc 102`, is busy" in in_words(run.found["stall", "k"]).message
    assert in_words(run.found["runaway", "k"]).message.startswith(
        "k n=1 has taken 1.7 GiB so far, in ptxas"
    )
    run.trial(1, 0)
    run.tick()
    assert [(key, each.active) for key, each in run.found.items()] == [(("runaway", "k"), False)]


@given(
    st.integers(GIB, 1 << 41),
    st.integers(MIB, 4 * GIB),
    st.integers(0, 8 * GIB),
    st.integers(1, 256),
)
def test_a_suggested_cap_fits_and_kills_no_usual_candidate(limit, fresh, peak, wanted):
    if fit := fitting_cap(limit, 100 * MIB, fresh, peak, wanted):
        count, cap = fit
        assert 1 <= count <= wanted and cap > fresh
        assert 100 * MIB + count * (cap + peak) < 0.75 * limit
        assert cap + peak <= 1.5 * cap + MIB
    else:
        assert 100 * MIB + 3 * (fresh + peak) > 0.7 * limit


def test_a_pool_that_hung_before_gpumon_came_is_a_stall():
    judge = Judge(Request(None, "", "", job=Job("x", "x", 7)), Lookups())
    judge.apply(p.ProcessStarted(0, "p1", 7, "main", "x"))
    judge.apply(p.ProcessStarted(0, "p2", 8, "worker", "worker"))
    judge.apply(p.WorkerChanged(0, "p2", "ready", 1))
    kinds = []
    for time_s in (1, 30, 62):
        judge.apply(p.Sample(time_s, {"rss_bytes": {"p1": GIB, "p2": GIB}}))
        kinds.append([each.kind for each in judge.findings()])
    assert kinds == [[], [], ["stall"]]


def test_causes_are_ranked_by_what_is_left_and_by_peak():
    def trial(number, block, warps):
        left, peak = 8 * MIB * (block == 128), 100 * MIB * (warps == 1)
        footprint = Footprint(left + GIB * (number == 0), peak, first=number == 0)
        candidate = Candidate(number, "k", {"n": 1}, {"block": block, "warps": warps, "i": number})
        return p.Trial(0, candidate, Outcome("ok", footprint=footprint), "measured", "p1", 1)

    grid = itertools.product(range(20), (32, 64, 128), (1, 4))
    causes = Causes().add(trial(n, block, warps) for n, (_, block, warps) in enumerate(grid))
    first = causes.ranked()[0]
    assert (first.label, first.left_bytes_per_trial) == ("k block=128", 8 * MIB)
    assert len(causes.ranked()) == 6, "neither an index nor a constant is a cause"
    assert causes.ranked(by_peak=True)[0].label == "k warps=1"


def test_an_attached_job_is_told_which_cap_to_start_with_even_after_it_ends():
    script = Script(2, Job("tune.py", "python tune.py", pid=1))
    for _ in range(300):
        for source in script.seats.values():
            script.rss[source] += MIB
        script.tick()
    found = script.found["leak", "Workers"]
    assert in_words(found).advice == "To hold it, start the job with: gpumon run --max-rss 22G"
    over = Finding(60, replace(found, time_s=script.time_s, active=False))
    assert matters(over, 301, is_live=False)
    assert not matters(over, 301, is_live=True) and not matters(over, 400, is_live=False)
