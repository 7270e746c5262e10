"""What is around a run: opening, menus, keys, names, memory, housekeeping and the tray."""

import copy
import queue
import threading
from pathlib import Path

import pytest
import reference
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QAccessible, QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import (
    QAbstractButton,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QDialog,
    QHeaderView,
    QLabel,
    QLineEdit,
    QMenuBar,
    QWidget,
)
from support import LOGS, gpumon

from gpumon.formats.exports.export import export
from gpumon.gui import opening
from gpumon.gui.dialogs.export_dialog import ExportDialog
from gpumon.gui.dialogs.help_dialogs import ShortcutsDialog
from gpumon.gui.kit import settings, theme
from gpumon.gui.run.compare_view import CompareView
from gpumon.gui.start.housekeeping import BaselineDialog, LabelDialog
from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.protocol.commands import Pause
from gpumon.protocol.endings import RunEnding
from gpumon.protocol.records import Forecast, Remedy
from gpumon.runlog.home import home
from gpumon.runlog.source import Batch, Origin, Source
from gpumon.sources.opening import open_source
from gpumon.state.run import RunState

LEAK = p.Found(
    20,
    "leak",
    "Workers",
    "Worker 1 leaks 1 GiB an hour. At this rate, host memory reaches its limit of 4 GiB in 2 h.",
    "A restart frees it.",
    forecast=Forecast(2 << 30, 3e5, 2e5, 4e5, 4 << 30),
    remedy=Remedy(restart=True, max_rss_bytes=1 << 30),
    level="alarm",
)


def past(seed=0, workers=2, ends=False):
    return list(reference.events(30, 48, 3, workers, gpus=2, seed=seed, ends=ends))


def stored(name, seed=0):
    return reference.store(home() / "runs" / name, past(seed, ends=True))


class Relayed(Source):
    """A live run that a test relays, as a link to another host would."""

    def __init__(self, events):
        super().__init__(Origin("id", "box:id", "relayed"), reference.REQUEST)
        self.past, self.news, self.sent = events, queue.Queue(), []
        self.news.put(Batch(events, current=True))

    def batches(self, cursor=None):
        return iter(self.news.get, None)

    def events(self, **kinds):
        return iter(self.past)

    def send(self, command):
        self.sent.append(command)
        return "Done."

    def close(self):
        self.news.put(None)


@pytest.fixture
def live(user):
    user.window.show_source(Relayed(past()))
    return user.loaded()


def tell(user, view, *events, **more):
    version = view.model.version
    view.model.source.news.put(Batch(list(events), current=True, **more))
    user.wait(lambda: view.model.version > version)


WINDOW_COMMANDS = {
    *("new_run", "attach", "open_file", "open_folder", "open_host", "quit"),
    *("clock_time", "next_tab", "previous_tab", "full_screen"),
}


def enabled(user):
    return {name for name, action in user.window.menus.items.items() if action.isEnabled()}


def drop(user, *paths):
    data = QMimeData()
    data.setUrls([QUrl.fromLocalFile(str(path)) for path in paths])
    how = (Qt.DropAction.MoveAction | Qt.DropAction.CopyAction, data)
    held = (Qt.MouseButton.LeftButton, Qt.KeyboardModifier.ShiftModifier)
    for event in (
        QDragEnterEvent(QPointF(9, 9), *how, *held),
        QDropEvent(QPointF(9, 9), *how, *held),
    ):
        QApplication.sendEvent(user.window, event)
        assert event.isAccepted() and event.dropAction() == Qt.DropAction.CopyAction


def test_a_dropped_log_shows_only_what_it_has_and_is_remembered(user):
    drop(user, LOGS / "nvidia-smi.csv")
    view = user.loaded()
    assert view.header.state.text() == "log"
    assert view.results.offered() == [
        *("Summary", "Timeline", "GPUs", "Log"),
        *("Findings", "Events", "About"),
    ]
    assert not enabled(user) & {"pause", "stop", "resume", "again", "annotate", "delete", "Trials"}
    user.open_app()
    (link,) = user.window.start_page.recent
    user.click(link)
    assert user.loaded().model.name == "nvidia-smi.csv"
    assert (home() / "window.ini").exists()


def test_several_dropped_files_open_as_one_run_or_each_in_a_tab(user):
    logs = (LOGS / "psrecord.txt", LOGS / "tinygrad-0.14-beam-debug2.log")
    drop(user, *logs)
    user.answer("As one run")
    state = user.loaded().model.state
    assert state.done and state.curves.of(metrics.RSS) and len(user.window.views) == 1
    assert settings.recent() == [[*map(str, logs)]]
    drop(user, *logs)
    user.answer("Each in a tab")
    user.wait(lambda: len(user.window.views) == 3)


def test_what_cannot_be_opened_says_why_and_can_be_tried_again(user):
    Path("<b>.csv").write_text("hello\n")
    page = user.window.open_as_one(["<b>.csv"])
    user.wait(page.again.isVisible)
    assert page.title.text() == "Cannot open <b>.csv" and "<b>.csv" in page.problem.text()
    assert settings.recent() == []
    Path("<b>.csv").write_text("time_s,rss (MiB)\n0,10\n1,11\n2,12\n")
    user.click(page.again)
    user.loaded()
    assert user.window.tabs.count() == 2


def test_a_slow_source_leaves_the_window_free_and_is_let_go_if_cancelled(user, monkeypatch):
    source, may_open = Relayed([]), threading.Event()
    monkeypatch.setattr(opening, "open_sources", lambda _: may_open.wait(60) and source)
    user.window.compare(["box:a"], ["box:b"])
    assert user.view.title.text() == "Opening box:b and 1 more…"
    page = user.view
    user.click(page.leave)
    may_open.set()
    user.wait(lambda: None in source.news.queue)
    assert user.window.tabs.count() == 1


def test_open_exits_with_2_at_once_for_what_does_not_exist():
    assert "no run folder or run id 'absent'" in gpumon("open", "absent", expect=2).stderr


def test_an_archive_of_a_live_run_is_a_snapshot_and_not_a_death(user):
    export(open_source(str(reference.store(Path("run"), past()).path)), "trials", Path("a.gpumon"))
    drop(user, Path("a.gpumon").absolute())
    view = user.loaded()
    assert view.header.state.text() == "snapshot"
    user.wait(lambda: "while the run was still going" in view.banner.message.text())
    assert not enabled(user) & {"resume", "again", "annotate", "delete"}


def test_menus_follow_the_run_and_their_keys_work(user, live):
    steering = {"pause", "stop", "restart_workers", "cap"}
    user.wait(lambda: steering <= enabled(user))
    assert not enabled(user) & {"resume", "restart_job", "detach"}
    user.press("Ctrl+P")
    assert user.wait(lambda: live.model.source.sent) == [Pause()]
    tell(user, live, p.StateChanged(30, "paused"))
    user.wait(lambda: user.window.menus.items["pause"].text() == "&Continue")
    user.press("Ctrl+7")
    user.press("Ctrl+F")
    user.qtbot.keyClicks(QApplication.focusWidget(), "retired")
    assert user.cells(live.results.events, "Kind") == ["retire"] * 3
    user.press("Ctrl++")
    assert live.timeline.span_s[0] > 0
    user.press("Ctrl+PgUp")
    assert enabled(user) == WINDOW_COMMANDS
    user.press("Ctrl+PgDown")
    tell(user, live, p.StateChanged(31, "finished"))
    user.wait(lambda: not steering & enabled(user))
    user.press("F1")
    words = [each.text() for each in user.dialog(ShortcutsDialog).findChildren(QLabel)]
    assert words[words.index("Export") + 1] == "Ctrl+E"


def test_no_key_is_claimed_twice(user):
    def walk(menu):
        letters = [
            a.text().partition("&")[2][:1].lower() for a in menu.actions() if "&" in a.text()
        ]
        assert len(letters) == len(set(letters)), menu.title()
        for action in menu.actions():
            yield from (keys.toString() for keys in action.shortcuts())
            yield from walk(action.menu()) if action.menu() else ()

    keys = [key for menu in user.window.menus.menus for key in walk(menu)]
    assert len(keys) == len(set(keys)) > 30 and all(keys)


def test_a_dropped_link_is_plain_and_stops_the_clock_and_the_controls(user, live):
    tell(user, live, LEAK, link="The link to box has dropped. Trying again.")
    user.wait(lambda: live.header.state.text() == "disconnected")
    user.wait(lambda: live.banner.text == "The link to box has dropped. Trying again.")
    assert live.header.summary.text().startswith("last heard at 30 s")
    controls = (
        live.header.pause,
        live.header.stop,
        live.findings.cap,
        live.workers.max_rss,
    )
    user.wait(lambda: not any(each.isEnabled() for each in controls))
    user.wait(lambda: "stop" not in enabled(user))
    tell(user, live)
    user.wait(lambda: all(each.isEnabled() for each in controls))
    assert not live.banner.isVisible()


def test_a_finding_turns_to_history_when_its_run_ends(user, live):
    tell(user, live, LEAK)
    user.wait(lambda: "At this rate" in live.findings.text)
    tell(user, live, p.StateChanged(31, "finished"))
    user.wait(lambda: "Worker 1 leaked" in live.findings.message.text())
    assert not live.findings.cap.isVisible()


def test_events_and_output_follow_a_state_that_is_replaced(user, live):
    state = RunState(reference.REQUEST)
    for event in (*past(), p.Output(30, "p9", "one\n")):
        state.apply(event)
    for page in ("Events", "Output"):
        live.results.show_page(page)
        tell(user, live, state=copy.deepcopy(state))
        live.results.refresh()
    state.log.notices.insert(1, p.Notice(0.5, "crash", "From a part that was late."))
    state.log.outputs.insert(0, ("job", p.Output(1, "p9", "zero\n")))
    state.log.output_count += 1
    tell(user, live, state=state)
    live.results.refresh()
    assert [line.split()[-1] for line in live.results.output.toPlainText().splitlines()] == [
        "zero",
        "one",
    ]
    live.results.show_page("Events")
    assert list(live.results.events.rows) == state.log.notices


def test_nothing_is_redrawn_out_of_sight(user, live):
    for hide, show, message in (
        (user.window.showMinimized, user.window.showNormal, "a"),
        (lambda: user.window.turn_tab(1), lambda: user.window.turn_tab(1), "b"),
    ):
        live.results.show_page("Events")
        hide()
        tell(user, live, p.Notice(30, "crash", message), p.StateChanged(30, "paused"))
        assert not live._clock.isActive()
        assert message not in user.cells(live.results.events, "What happened")
        show()
        user.wait(
            lambda message=message: message in user.cells(live.results.events, "What happened")
        )


def test_the_tray_lists_live_runs_and_is_told_of_findings(user, live, monkeypatch):
    tray, said = user.window.tray, []
    monkeypatch.setattr(tray, "announce", lambda *words: said.append(words))
    tell(user, live, LEAK)
    assert said == [("reference", LEAK.message)]
    entry = tray.contextMenu().actions()[0]
    assert entry.text() == "reference: running, 100%, with a finding"
    user.window.turn_tab(1)
    entry.trigger()
    assert user.view is live
    tell(user, live, p.StateChanged(31, "finished"))
    assert tray.toolTip() == "gpumon" and not tray.isVisible()


def test_tab_goes_through_a_run_from_the_top_down_and_comes_round(user, live):
    tell(user, live, LEAK)
    user.wait(live.findings.isVisible)
    panes = [live.header, live.findings, live.results.tab_bar, live.timeline, live.workers]
    user.window.activateWindow()
    user.wait(user.window.isActiveWindow)
    live.header.pause.setFocus()
    order = []
    while not order or not live.header.pause.hasFocus():
        focused = QApplication.focusWidget()
        order += [n for n, pane in enumerate(panes) if pane.isAncestorOf(focused)]
        assert len(order) < 60, focused
        user.press("Tab")
    assert order == sorted(order) and set(order) == {0, 1, 2, 3, 4}
    for pane in [*panes[1:], panes[0]]:
        user.press("F6")
        assert pane.isAncestorOf(QApplication.focusWidget())
    user.window.turn_tab(1), user.window.turn_tab(-1)
    assert user.view is live and not live.header.isAncestorOf(live.focusWidget())


def test_the_banner_of_a_job_that_failed_names_its_exception(user, live):
    ending = RunEnding("exit_code", exit_code=1, exception="ValueError: no")
    tell(user, live, p.StateChanged(31, "failed", "The job exited with code 1.", ending=ending))
    user.wait(lambda: live.banner.message.text() == "The job exited with code 1: ValueError: no")


def unnamed(root):
    """Parts that Qt makes inside a control go by that control's name."""
    buddies = {each.buddy() for each in root.findChildren(QLabel)}
    for widget in root.findChildren(QWidget):
        parent = widget.parentWidget()
        is_control = widget.focusPolicy() & Qt.FocusPolicy.TabFocus or isinstance(
            widget, QAbstractButton
        )
        is_part = (
            isinstance(parent, QAbstractSpinBox | QComboBox | QLineEdit | QMenuBar)
            or isinstance(parent.parentWidget(), QComboBox)
            or isinstance(widget, QHeaderView)
            or widget.metaObject().className() == "QTableCornerButton"
            or widget.focusProxy()
        )
        name = widget.accessibleName()
        if isinstance(widget, QAbstractButton):
            name = QAccessible.queryAccessibleInterface(widget).text(QAccessible.Text.Name)
        if is_control and not is_part and widget not in buddies and not any(map(str.isalpha, name)):
            yield " in ".join(type(each).__name__ for each in (widget, parent, widget.window()))


def test_every_control_has_a_name(user, live):
    window = user.window
    window.compare([str(stored("a").path)], [str(stored("b", 1).path)])
    user.wait(lambda: isinstance(user.view, CompareView))
    window.ask_new_run()
    window.ask_attach()
    window.ask_host()
    live.header.export.click()
    live.header.compare.click()
    LabelDialog(window, "a")
    assert len(window.findChildren(QDialog)) == 6
    assert sorted(set(unnamed(window))) == []
    for dialog in window.findChildren(QDialog):
        dialog.reject()


def test_a_worker_has_one_colour_on_the_plot_in_its_row_and_in_tables(user, live):
    live.timeline.draw()
    colour = theme.current().process("Worker 2")
    assert (colour, "Worker 2") in [(c, text[:8]) for c, text in live.timeline.host.legend.entries]
    for page, table in (("Processes", live.results.processes), ("Events", live.results.events)):
        live.results.show_page(page)
        swatch = next(column.swatch for column in table.columns if column.swatch)
        assert colour in (theme.current().process(name) for name in map(swatch, table.rows) if name)
    picture = live.workers.rows[2].grab().toImage()
    assert colour in {picture.pixelColor(14, y).name() for y in range(picture.height())}


def test_the_layout_is_remembered_and_fits_a_small_screen(user, live):
    tell(user, live, LEAK)
    user.wait(live.findings.isVisible)
    least = user.window.minimumSizeHint()
    assert least.width() <= 1280 and least.height() <= 650
    live.results.show_trial(1)
    down = live.results.splitter
    user.wait(lambda: all(down.sizes()))
    down.moveSplitter(down.sizes()[0] - 20, 1)
    user.wait(lambda: settings.layout("down"))
    user.press("F9")
    assert not live.workers.isVisible()
    user.window.resize(780, 740)
    user.wait(lambda: user.window.height() == 740)
    share = down.sizes()[0] / sum(down.sizes())
    assert user.close_window("Keep running")
    user.open_app(resize=False)
    user.window.show_source(Relayed([*past(), LEAK]))
    view = user.loaded()
    view.results.show_trial(1)
    user.wait(lambda: all(view.results.splitter.sizes()))
    sizes = view.results.splitter.sizes()
    assert user.window.height() == 740 and not view.workers.isVisible()
    assert sizes[0] / sum(sizes) == pytest.approx(share, abs=0.02)


def test_a_live_run_leads_with_its_timeline_and_an_ended_one_with_its_summary(user):
    user.window.show_source(Relayed(past()))
    live = user.loaded(tab=None)
    assert live.timeline.isVisible() and live.results.currentWidget() is None
    tell(user, live, p.StateChanged(31, "finished"))
    user.wait(live.results.summary.isVisible)
    assert not live.timeline.isVisible()
    assert user.open(stored("a"), tab=None).results.summary.isVisible()


def test_an_event_leads_to_its_moment_and_a_selection_is_listed_under_the_plots(user, live):
    user.press("Ctrl+7")
    assert not live.timeline.isVisible()
    live.results.events.selectRow(2)
    user.press("Return")
    start_s, end_s = live.timeline.span_s
    assert live.timeline.isVisible() and 0 < start_s < live.results.events.selected().time_s < end_s
    user.press("Return")
    assert live.timeline.isVisible() and live.results.trials.isVisible()
    assert live.results.page_bar.tabText(0) == "Selected trials"
    user.click(live.results.close_button)
    assert live.model.stretch is None and not live.results.trials.isVisible()


def test_damaged_settings_are_ignored(user):
    home().mkdir(exist_ok=True)
    (home() / "window.ini").write_bytes(
        b"[General]\ngeometry=@ByteArray(x)\nrecent=[[1\ntheme=a,b\n\xff"
    )
    user.open_app(resize=False)
    assert (settings.recent(), theme.chosen()) == ([], "system") and user.window.width() > 600


def test_runs_are_named_compared_and_deleted_from_the_start_page(user):
    first, second = stored("a"), stored("b", 1)
    page = user.window.start_page
    page.runs.list_again()
    user.wait(lambda: user.cells(page.runs, "Id") == ["b", "a"])
    assert all(size.endswith("KiB") for size in user.cells(page.runs, "Size"))
    view = user.open(second)
    user.window.turn_tab(1)
    user.click_row(page.runs, 0)
    user.click(page.buttons["annotate"])
    dialog = user.dialog(LabelDialog)
    user.wait(dialog.verb.isEnabled)
    user.type(dialog.name, "<i>after</i>")
    dialog.note.setPlainText("With the fix.")
    user.click(dialog.verb)
    user.wait(lambda: user.cells(page.runs, "Note")[0] == "With the fix.")
    assert user.window.tabs.tabText(1) == view.model.name == "<i>after</i>"

    user.click_row(page.runs, 1, Qt.KeyboardModifier.ControlModifier)
    user.click(page.buttons["compare"])
    comparison = user.wait(lambda: user.window.findChild(CompareView))
    user.wait(lambda: comparison.changes.rows)
    assert comparison.title.endswith("vs <i>after</i>")

    user.window.tabs.setCurrentIndex(0)
    user.click_row(page.runs, 0)
    user.click(page.buttons["delete"])
    assert "<i>after</i>" in user.answer("Delete")
    user.wait(lambda: user.cells(page.runs, "Id") == ["a"] and not user.window.views)
    assert first.path.exists() and not second.path.exists()


def test_a_run_is_compared_and_its_selection_exported_from_its_tab(user):
    stored("a")
    view = user.open(stored("b", 1))
    view.timeline.host.selected.emit(10, 20, True)
    user.press("Ctrl+E")
    dialog = user.dialog(ExportDialog)
    dialog.what.setCurrentText("Table of trials")
    user.type(dialog.file, "out.csv")
    user.click(dialog.verb)
    user.wait(lambda: "out.csv" in user.window.toast.text())
    assert len(Path("out.csv").read_text().splitlines()) == 1 + 16
    user.press("Ctrl+D")
    picker = user.dialog(BaselineDialog)
    user.wait(lambda: user.cells(picker.runs, "Id") == ["a"])
    user.click(picker.verb)
    user.wait(lambda: isinstance(user.view, CompareView) and user.view.changes.rows)
