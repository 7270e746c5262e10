"""The Export dialog and the Compare tab."""

import csv
import runpy
import threading
from pathlib import Path

import reference
from PySide6.QtGui import QImage
from PySide6.QtWidgets import QLabel
from small_runs import stored, timed

from gpumon.formats.exports.page import page
from gpumon.gui.dialogs.export_dialog import ExportDialog
from gpumon.gui.kit import theme
from gpumon.gui.run.compare_view import CompareView
from gpumon.protocol import events as p
from gpumon.protocol.records import Job, Request
from gpumon.runlog.damage import Damage
from gpumon.runlog.source import Origin
from gpumon.sources.folder import FolderSource
from gpumon.state.run import RunState


def dialog_for(user, source, stretch=None):
    dialog = ExportDialog(user.window, source, "my/sweep", stretch, user.window)
    messages = []
    dialog.submitted.connect(messages.append)
    dialog.open()
    return dialog, messages


def test_a_selection_is_exported_and_a_mistake_can_be_mended(user, tmp_path):
    source = FolderSource(stored(tmp_path / "run", *(timed(n, "k", 1.0) for n in range(1, 10))))
    dialog, messages = dialog_for(user, source, (2.5, 5.5))
    dialog.what.setCurrentText("Table of trials")
    assert dialog.file.text() == str(tmp_path / "my-sweep-trials.csv")
    user.type(dialog.file, "no/such/folder", enter=True)
    user.wait(lambda: "Cannot write" in dialog.problem.message.text())
    Path("out.csv").write_text("old")
    user.type(dialog.file, "out", enter=True)
    assert "already exists" in user.answer("Replace")
    assert "Wrote 3 rows" in user.wait(lambda: messages)[0]
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [row["trial"] for row in rows] == ["3", "4", "5"]

    dialog, messages = dialog_for(user, source)
    dialog.what.setCurrentText("Picture of the plots")
    user.click(dialog.verb)
    user.wait(lambda: messages)
    assert QImage("my-sweep.png").width() >= user.window.width()


def test_the_winners_are_exported_as_a_module_and_as_a_table(user, tmp_path):
    source = FolderSource(stored(tmp_path / "run", timed(1, "k", 2.0), timed(2, "k", 1.0)))
    for what in ("Winners as Python", "Table of winners"):
        dialog, messages = dialog_for(user, source)
        dialog.what.setCurrentText(what)
        user.click(dialog.verb)
        user.wait(messages.copy)
    assert runpy.run_path("my-sweep_winners.py")["config"]("k") == {"i": 2}
    (row,) = csv.DictReader(Path("my-sweep-best.csv").read_text().splitlines())
    assert (row["config"], row["time_ms"]) == ('{"i": 2}', "1.0")


def test_a_job_with_no_trials_says_how_to_get_them(user, tmp_path):
    stored(tmp_path / "run", request=Request(None, "", "", job=Job("tune.py", "python tune.py")))
    user.window.open_each([str(tmp_path / "run")])
    labels = user.loaded("Summary").results.summary.findChildren(QLabel)
    assert any("gpumon.record" in each.text() for each in labels)


def test_cancel_ends_an_export_and_leaves_no_file(user, tmp_path):
    cancelled = threading.Event()

    class Slow(FolderSource):
        def trial_tables(self, numbers=None):
            cancelled.wait(60)
            yield from super().trial_tables(numbers)

    dialog, messages = dialog_for(user, Slow(stored(tmp_path / "run", timed(1, "k", 1.0))))
    dialog.what.setCurrentText("Table of trials")
    user.click(dialog.verb)
    (draft,) = user.wait(lambda: list(tmp_path.glob(".*.part")))
    assert dialog.bar.isVisible()
    dialog.reject()
    cancelled.set()
    user.wait(lambda: not draft.exists())
    assert (messages, list(tmp_path.glob("*.csv"))) == ([], [])


def test_two_runs_are_compared_overlaid_and_swapped(user, tmp_path):
    def run(name, time_ms, mib):
        samples = [p.Sample(n, {"rss_bytes": {"p1": n * mib * reference.MIB}}) for n in (1, 2, 3)]
        started = p.ProcessStarted(0, "p1", 11, "worker", "worker")
        return FolderSource(stored(tmp_path / name, started, *samples, timed(3, "k", time_ms)))

    view = CompareView(run("a", 1.0, 100), run("b", 10.0, 200))
    user.window.add_page(view, view.title)
    user.wait(lambda: view.comparison)
    assert user.cells(view.changes, "Verdict") == ["slower, A and B unchecked"]
    assert ["Peak host memory", "300 MiB", "600 MiB", "+100%"] in view.overview.rows
    assert [max(each.getData()[1][:3]) / reference.MIB for each in view.memory.curves] == [300, 600]
    assert [each.getData()[1][-1] for each in view.times.curves] == [0, 1]
    view.swap()
    user.wait(lambda: user.cells(view.changes, "Verdict") == ["faster, A and B unchecked"])


def test_a_process_has_one_colour_in_the_window_and_the_report():
    names = ["Total", "Main", "Compilers", "Backend", "Spare", "Helpers"]
    for name in (*names, *(f"Worker {n}" for n in range(1, 10))):
        state = RunState(reference.REQUEST)
        state.apply(p.Sample(1, {"bytes": {name: reference.MIB}}))
        html = page(Origin(None, "log", "log"), state, None, Damage())
        light, dark = theme.LIGHT.process(name), theme.DARK.process(name)
        assert f'stroke="{light}" stroke-width="1.5"' in html
        assert f'[stroke="{light}"] {{ stroke: {dark}; }}' in html
