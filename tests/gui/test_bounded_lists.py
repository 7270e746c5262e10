"""The window says so where it lists only some of a run's events or processes."""

from small_runs import stored

from gpumon.protocol import events as p
from gpumon.sources.folder import FolderSource
from gpumon.state import log, processes


def test_events_and_processes_that_are_left_out_are_counted(user, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "MOST_ENDED", 8)
    monkeypatch.setattr(log, "MOST_NOTICES", 400)
    events = []
    for n in range(9):
        events += [p.ProcessStarted(1, f"p{n}", 20 + n, "helper", "cc"), p.ProcessEnded(1, f"p{n}")]
    events += [p.Notice(2, "retire", f"Number {n}.") for n in range(500)]
    user.window.show_source(FolderSource(stored(tmp_path / "run", *events)))
    results = user.loaded().results
    user.wait(lambda: user.view.model.ended)
    results.show_page("Processes")
    assert len(results.processes.rows) == 1 + 6
    assert results.left_out.toolTip().startswith("3 more ended processes")
    assert results.left_out.isVisible()
    results.show_page("Events")
    assert results.left_out.toolTip().startswith(f"{502 - len(results.events.rows)} more events")
    results.show_page("About")
    assert results.left_out.isHidden()
