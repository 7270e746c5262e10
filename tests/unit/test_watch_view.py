"""What `gpumon watch` shows and sends, with no terminal."""

import re
from pathlib import Path

import eight_gpus as eight
import pytest
import reference
from msgspec.structs import replace
from rich.cells import cell_len
from small_runs import command
from support import GIB, LOGS

from gpumon.protocol import events as p
from gpumon.protocol.commands import Inspect, Pause, RestartJob, RestartWorkers, SetLimits
from gpumon.protocol.inspection import Site
from gpumon.protocol.records import Candidate, Footprint, Job, Outcome, Remedy, Verdict
from gpumon.runlog.source import Batch
from gpumon.sources.opening import open_source
from gpumon.state.series import Series
from gpumon.tui import text
from gpumon.tui.charts import charts
from gpumon.tui.pages import PAGES
from gpumon.tui.view import WatchView, header
from gpumon.views import history, memory, winners
from gpumon.views.columns import Column, Grid
from gpumon.views.followed import FollowedRun
from gpumon.views.memory_curves import MemoryCurve

DATA = Path(__file__).parents[1] / "data"
WRAPPED, ATTACHED = Job("train.py", "python train.py"), Job("train.py", "python train.py", pid=7)


@pytest.fixture(autouse=True)
def in_unicode(monkeypatch):
    for module in ("text", "charts"):
        monkeypatch.setattr(f"gpumon.tui.{module}.has_unicode", lambda: True)


def live(*events, job=None):
    """The events are given to the view directly."""
    source = open_source(str(DATA / "format-3"))
    source.request = replace(reference.REQUEST, job=job)
    run = FollowedRun(source)
    run.take(Batch([*events], current=True))
    return WatchView(run)


def screen(view, width=80, height=24):
    return ["".join(each.text for each in line) for line in view.lines(width, height)]


def words(view):
    return " ".join(" ".join(screen(view)).split())


def press(view, *keys):
    """The commands that they send."""
    sent = (view.press(key, key if len(key) == 1 else None) for key in keys)
    return [each for each in sent if each]


def eight_gpus(remedy=None):
    events = [*reference.events(60, 300, workers=8, ends=False)]
    uuid = next(each for each in events if isinstance(each, p.GpusFound)).gpus[6].uuid
    who = {"count": 1, "role": "worker", "name": "worker", "workers": [7]}
    facts = {"form": "gpu", "who": who, "label": "GPU 6"}
    leak = p.Found(59, "leak", "GPU 6", facts=facts, level="alarm", remedy=remedy)
    return live(*events, replace(leak, evidence={"gpu": uuid}, bytes_per_s=9 * GIB / 3600))


def pool_worker(cooperative):
    began = p.ProcessStarted(1, "p1", 11, "worker", "worker")
    return began, p.WorkerChanged(1, "p1", "ready", 1, None, "multiprocessing", cooperative)


def assert_every_page_fits(view):
    for width, height in ((80, 24), (200, 60), (33, 9), (1, 1)):
        for page in range(1, len(PAGES) + 1):
            press(view, str(page))
            lines = screen(view, width, height)
            assert {*map(cell_len, lines)} == {width} and len(lines) == max(height, 4)


@pytest.mark.parametrize(
    "path",
    [
        *(DATA / name for name in ("format-1", "format-3-job", "format-2-shards.gpumon")),
        *(LOGS / name for name in ("nvidia-smi.csv", "psrecord.txt", "triton-forms.log")),
    ],
    ids=lambda path: path.name,
)
def test_any_source_fits_any_terminal_and_takes_no_commands(path):
    run = FollowedRun(open_source(str(path)))
    view = WatchView(run)
    assert "Reading the run" in words(view)
    for update in run.updates():
        run.take(update)
    assert_every_page_fits(view)
    assert press(view, "p", "i", "c", "r") == [] and "is not live" in words(view)


def test_once_prints_the_winners_and_the_ending_as_plain_text(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    frame = command("watch", DATA / "format-3", "--once")
    assert all(each in frame for each in ("finished", "How it ended", "Host memory", "Winners"))
    assert "\x1b" not in frame and "q quit" not in frame


def test_eight_gpus_fit_80_by_24_and_the_leaking_one_stands_out_without_colour():
    view = eight_gpus()
    lines = screen(view)
    assert re.findall(r"GPU (\d) [▁-█]", "".join(lines)) == [*"01234567"]
    (marked,) = [line for line in lines if "▲" in line]
    assert "GPU 6" in marked and "9 GiB/h" in marked
    for part in ("Alarm", "Host memory", "Workers (8)", "Winners", "Failures", "r restart"):
        assert any(line.startswith(part) for line in lines), part
    (marked,) = [line for line in screen(view, 80, 14) if "▲" in line]  # not all of them fit
    assert "GPU 6" in marked
    assert_every_page_fits(view)


def test_a_spike_of_one_sample_and_a_gap_both_show():
    state, series = live().run.state, Series()
    state.time_s = 10_000
    for second in range(10_001):
        series.add(second, None if 6000 < second < 8000 else 7.5 * GIB if second == 2500 else GIB)
    lines = charts("", [MemoryCurve("Host", series)], state, 49, 10)
    rows = [line[1].text for line in lines[1:-1]]
    assert lines[1][0].text.strip() == "8 GiB│"
    assert [n for n, cell in enumerate(rows[0]) if cell != " "] in ([9], [10], [9, 10])
    assert {row[25:31] for row in rows} == {" " * 6}


def test_a_whole_table_loses_no_cell_to_a_narrow_terminal():
    config = " ".join(f"BLOCK_{n}=128" for n in range(12))
    columns = [
        Column("Kernel", lambda _: "\u6f22\u5b57" * 9),
        Column("Config", lambda _: config, long="values"),
    ]
    columns += [Column(f"Figure{n}", lambda _, n=n: f"{n}.5 ms") for n in range(6)]
    lines = ["".join(each.text for each in line) for line in text.table(Grid(columns, [0]), 50)]
    assert max(map(cell_len, lines)) <= 50
    assert {*config.split(), *(f"{n}.5" for n in range(6))} <= {*" ".join(lines).split()}


def test_a_finding_s_remedy_is_one_key_and_enter_away():
    view = eight_gpus(Remedy(restart=True, worker=7, max_rss_bytes=2 * GIB))
    assert "c: Cap at 2 GiB · r: Restart worker 7" in words(view)
    assert press(view, "r", "enter") == [RestartWorkers(7)]
    assert press(view, "c", "enter") == [SetLimits(max_rss_bytes=2 * GIB)]
    assert press(view, "c", *"none", "enter") == [SetLimits(max_rss_bytes=None)]
    assert press(view, "c", "up", *"none", "enter", "escape") == []  # the count of workers
    assert press(view, "r", "escape", "enter", "i", "p") == [Inspect(), Pause()]


def test_a_job_is_restarted_only_after_a_yes():
    view = live(job=WRAPPED)
    assert press(view, "r", "enter") == [] and "What it has not saved is lost" in words(view)
    assert press(view, "enter", "enter", "n") == []
    assert press(view, "enter", "y") == [RestartJob()]


def test_an_attached_job_refuses_what_is_unsafe_and_says_why():
    view = live(*pool_worker(cooperative=False), job=ATTACHED)
    for keys in (["r", "enter"], ["c", "down", "8", "G", "enter"], ["i"]):
        assert press(view, *keys) == [] and "`gpumon run`" in view.answer[0]
        press(view, "escape")
    assert press(view, "c", "8", "G", "enter") == [SetLimits(max_total_bytes=8 * GIB)]
    assert press(view, "r", "down", "enter") == [] and "hangs for good" in words(view)
    assert press(view, "y") == [RestartWorkers(1, now=True, force=True)]


def test_a_yes_never_kills_the_worker_that_has_since_taken_the_number():
    view = live(*pool_worker(cooperative=False), job=WRAPPED)
    press(view, "r", "up", "enter")
    successor = [replace(each, source="p2") for each in pool_worker(cooperative=False)]
    view.run.take(Batch([p.ProcessEnded(2, "p1"), *successor], current=True))
    assert press(view, "y") == [] and "has ended already" in words(view)


def test_nothing_is_sent_while_the_link_is_down():
    view = live()
    press(view, "r")
    view.run.take(Batch(current=True, link="gpu1 has gone quiet."))
    assert press(view, "enter", "p") == []
    assert "disconnected" in words(view) and "Nothing was sent. gpu1 has gone quiet." in words(view)


def test_the_workers_rates_add_up_to_their_finding_s_and_its_line_has_its_share():
    per_hour = GIB / 3600
    events = [p.ProcessStarted(0, f"p{n}", 10 + n, "worker", "worker") for n in (1, 2, 3)]
    events += [p.WorkerChanged(0, f"p{n}", "ready", n) for n in (1, 2, 3)]
    rates = {"p1": 1, "p2": 3, "p3": 5}
    judged = {source: Verdict("leak", rate * per_hour) for source, rate in rates.items()}
    facts = {"form": "host", "who": "workers", "cure": "restart"}
    leak = p.Found(2, "leak", "Workers", facts=facts, evidence={"pids": "11 12"}, level="alarm")
    site = Site("/project/tune.py", 7, "record", GIB, 0.54, "heap")
    leak = replace(leak, bytes_per_s=8 * per_hour, sites=(site,))
    view = live(*events, p.Judged(1, {"rss_bytes": judged}), leak)
    assert re.findall(r"Worker \d .*?grows (\d) GiB/h", words(view)) == ["2", "6", "5"]
    (shown,) = history.pressing(view.run.state, is_live=True)
    assert shown.headline == "Workers leak 8 GiB an hour, 54% of it at tune.py:7."


def sweep_of(kernels, sizes):
    for number, (kernel, seq) in enumerate((k, n) for n in sizes for k in kernels):
        shape = {"batch": 1, "heads": 32, "dtype": "bfloat16", "seq": seq}
        candidate = Candidate(number, kernel, shape, {"BLOCK_M": 128, "BLOCK_N": 64, "warps": 4})
        yield p.Trial(number, candidate, Outcome("ok", 1.0, 0, 100), "measured", "p0", 100)


def test_winners_are_in_order_and_a_few_of_them_cover_every_kernel():
    run = live(*sweep_of("ba", (1024, 64, 512))).run
    grid = winners.report(run.source.origin, run.state)

    def names(grid):
        return " ".join(f"{row.group.kernel}{row.group.shape['seq']}" for row in grid.rows)

    assert names(grid) == "b64 b512 b1024 a64 a512 a1024"
    assert names(winners.a_few(grid, 3)) == "b64 b512 a64"


def test_shapes_that_are_cut_keep_what_tells_them_apart():
    view = live(*sweep_of(["flash_attention_fwd"], (512, 1024)))
    cut = "".join(screen(view, height=8))
    assert re.findall(r"fwd +(seq=\d+) …", cut) == ["seq=512", "seq=1024"]


@pytest.mark.parametrize(("left", "named"), [((100, 101), ["k"]), ((100, 300), ["k n=1", "k"])])
def test_a_value_is_a_cause_only_if_it_leaves_more_than_the_others(left, named):
    outcomes = (Outcome("ok", 1.0, footprint=Footprint(left_bytes=size)) for size in left)
    trials = [
        p.Trial(n, Candidate(n, "k", {}, {"n": n}), o, "measured", "p0", 9)
        for n, o in enumerate(outcomes)
    ]
    state = live(*trials, p.Found(2, "leak", "Workers", "It leaks.")).run.state
    assert [cause.label for cause in memory.worst_causes(state).rows] == named


def test_a_gpu_s_holders_include_other_programs():
    view = live(*eight.events())
    press(view, "4")
    assert re.search(r"GPU 2 .* others 20 GiB, worker 3 4 GiB", "\n".join(screen(view, 120, 40)))


def test_an_attached_job_whose_log_is_read_is_not_told_to_give_one():
    run = live(p.Output(1, "p0", "step 1\n"), job=ATTACHED).run
    assert "log has no tuner's lines" in winners.remarks(run.source.origin, run.state)


def test_a_run_with_an_alarm_is_not_shown_in_green():
    styles = (header(view.run, 80)[-2].style for view in (live(), eight_gpus()))
    assert [style.color.name for style in styles] == ["green", "red"]
