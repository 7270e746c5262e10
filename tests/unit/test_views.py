"""What the terminal, the page and the copied configs say alike."""

import pytest
import reference
from msgspec.structs import replace
from small_runs import command, stored, timed
from support import LOGS

from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.records import Job, Verdict
from gpumon.state import processes

WRAPPED = replace(reference.REQUEST, job=Job("tune.py", "python tune.py"), kind="wrapped")
ATTACHED = replace(reference.REQUEST, job=Job("tune.py", "python tune.py", 11), kind="attached")


def page_of(source, tmp_path):
    command("export", source, "-o", tmp_path / "report.html")
    return (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("asked", "ending", "verdict"),
    [
        (reference.REQUEST, "stopped", "best so far"),
        (reference.REQUEST, "interrupted", "best so far"),
        (reference.REQUEST, "finished", "fastest"),
        (WRAPPED, "finished", "fastest"),
        (WRAPPED, "failed", "fastest"),
        (ATTACHED, "stopped", "fastest"),
    ],
)
def test_a_winner_is_the_best_so_far_only_if_its_run_can_go_on(tmp_path, asked, ending, verdict):
    verdict += ", unchecked"
    events = [p.Began(0, 1.7e9, 9, "node"), timed(1, "k", 2.0), p.StateChanged(2, ending)]
    reference.store(tmp_path / "run", events, request=asked)
    assert f"  {verdict}\n" in command("report", tmp_path / "run")
    assert command("report", "--triton", tmp_path / "run").endswith(f"2 ms, {verdict}\n")
    assert f"<td>{verdict}</td>" in page_of(tmp_path / "run", tmp_path)


def test_the_winner_of_a_log_that_was_cut_off_is_the_fastest(tmp_path):
    cut = (LOGS / "kernel-tuner-1.5.json").read_text().rstrip().removesuffix("}").rstrip()
    (tmp_path / "cache.json").write_text(cut.removesuffix("}").rstrip() + ",")
    said = command("report", tmp_path / "cache.json")
    assert ": interrupted" in said and "  fastest" in said and "best so far" not in said


def test_a_host_metric_with_a_label_is_named_beside_the_peak(tmp_path, monkeypatch):
    added = (
        metrics.HostMetric("pinned_bytes", metrics.JOB, label="Pinned"),
        metrics.HostMetric("oom_near_misses", metrics.HOST, label="OOM near misses"),
        metrics.HostMetric("dirty_bytes", metrics.HOST, label="Dirty"),
    )
    monkeypatch.setattr(metrics, "OF_HOST", (*metrics.OF_HOST, *added))
    values = {
        metrics.RSS: {"p1": 9 * reference.MIB},
        metrics.SWAP: {metrics.JOB: 2 * reference.MIB},
        "pinned_bytes": {metrics.JOB: 3 * reference.MIB},
        "oom_near_misses": {metrics.HOST: 1200},
        "dirty_bytes": {metrics.HOST: 0},
    }
    stored(tmp_path / "run", p.ProcessStarted(0, "p1", 11, "worker", "worker"), p.Sample(1, values))
    beside = "2 MiB in swap, 3 MiB pinned, 1,200 OOM near misses"
    assert f"Host memory peaked at 9 MiB, {beside}." in command("report", tmp_path / "run")
    assert f">{beside}<" in page_of(tmp_path / "run", tmp_path)


def test_the_page_counts_the_events_and_processes_that_it_leaves_out(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "MOST_ENDED", 8)
    events = []
    for n in range(9):
        events += [p.ProcessStarted(1, f"p{n}", 20 + n, "helper", "cc"), p.ProcessEnded(1, f"p{n}")]
    events += [p.Notice(2, "retire", f"Number {n}.") for n in range(300)]
    verdicts = {metrics.PSS: {metrics.JOB: Verdict("flat")}}
    stored(tmp_path / "run", *events, p.Judged(3, verdicts))
    page = page_of(tmp_path / "run", tmp_path)
    assert "3 more ended processes are in `gpumon export --table samples`." in page
    assert "102 more events are in `gpumon export --table events`." in page
