"""No control moves under the pointer, and the wheel changes no field."""

from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import (
    QAbstractButton,
    QApplication,
    QComboBox,
    QLineEdit,
    QScrollBar,
    QSpinBox,
    QWidget,
)
from test_shell import LEAK, Relayed, live, past, tell  # noqa: F401

from gpumon.gui.dialogs.form_dialog import FormDialog
from gpumon.gui.kit import steady
from gpumon.gui.kit.table import Table
from gpumon.protocol import events as p
from gpumon.protocol import metrics
from gpumon.views.columns import Column


def places(window, *panes):
    QApplication.processEvents()
    controls = (each for pane in panes for each in pane.findChildren(QWidget))
    return {
        each: (each.mapTo(window, QPoint()), each.size())
        for each in controls
        if isinstance(each, QAbstractButton | QLineEdit | QComboBox) and each.isVisible()
    }


def is_of_gpus(event):
    return isinstance(event, p.GpusFound) or metrics.GPU_USED in getattr(event, "values", ())


def aim_at(widget, monkeypatch, is_on=True):
    monkeypatch.setattr(steady, "REST_S", 1e9)
    widget.setAttribute(Qt.WidgetAttribute.WA_UnderMouse, is_on)


def test_banners_and_states_come_and_go_and_move_nothing(user, live, monkeypatch):  # noqa: F811
    user.wait(lambda: live.workers.rows)
    before = places(user.window, live.header, live.workers)
    tell(user, live, LEAK, p.StateChanged(31, "paused", "Paused. " + "It is long. " * 90))
    user.wait(lambda: live.findings.isVisible() and live.header.pause.text() == "Continue")
    said = "Worker 1 leaks 1 GiB an hour; the limit is about 2 h away."
    assert live.findings.message.text() == said
    assert places(user.window, live.header, live.workers) == before
    live.refusal.say("No. " * 500)
    assert (live.refusal.message.text(), live.findings.isVisible()) == ("No.", False)
    assert live.refusal.more.text().endswith("more") and "A restart frees" in live.refusal.others
    assert places(user.window, live.header, live.workers) == before

    aim_at(live.header, monkeypatch)
    before = places(user.window, live.header)
    tell(user, live, p.StateChanged(32, "stopped"))
    user.wait(lambda: not live.header.stop.isEnabled())
    assert places(user.window, live.header) == before
    aim_at(live.header, monkeypatch, is_on=False)
    user.wait(live.header.stop.isHidden)


def test_a_plot_s_controls_stay_put_through_a_zoom_and_a_gpu_s_first_reading(user, monkeypatch):
    events = past(workers=8)
    user.window.show_source(Relayed([each for each in events if not is_of_gpus(each)]))
    view = user.loaded()
    timeline = view.timeline
    user.settle()
    before = places(user.window, timeline)
    assert {timeline.host.scope, timeline.times.picker} < before.keys()
    timeline.zoom_in()
    user.wait(timeline.show_all_button.isVisible)
    scope = timeline.host.scope
    assert places(user.window, timeline)[scope][0].x() == before[scope][0].x()
    user.settle()
    before = places(user.window, timeline)
    aim_at(timeline, monkeypatch)
    tell(user, view, *filter(is_of_gpus, events))
    timeline.refresh()
    assert places(user.window, timeline) == before
    aim_at(timeline, monkeypatch, is_on=False)
    user.wait(timeline.gpu.canvas.isVisible)


def test_a_column_fits_the_rows_that_are_scrolled_to(user):
    table = Table("Names", [Column("Name", str), Column("Last", str)], "")
    user.qtbot.addWidget(table)
    table.replace(["out of resources" if n == 997 else "ok" for n in range(1000)], identity=str)
    table.show()
    user.wait(lambda: table.verticalScrollBar().maximum() > 900)
    needed_px = table.fontMetrics().horizontalAdvance("out of resources")
    assert table.columnWidth(0) < needed_px
    table.verticalScrollBar().triggerAction(QScrollBar.SliderAction.SliderToMaximum)
    user.wait(lambda: table.columnWidth(0) > needed_px)


def test_rows_stay_while_they_are_aimed_at_and_catch_up_when_the_pointer_rests(user, monkeypatch):
    table = Table("Names", [Column("Name", str)], "")
    user.qtbot.addWidget(table)
    table.replace("ab", identity=str)
    aim_at(table, monkeypatch)
    for rows in ("ba", "cb"):
        table.replace(rows, identity=str)
        assert table.rows == ["a", "b"]
    monkeypatch.setattr(steady, "REST_S", 0)
    user.wait(lambda: table.rows == ["c", "b"])


def test_no_field_takes_the_wheel_and_no_problem_moves_a_form(user, live):  # noqa: F811
    for command in ("new_run", "attach", "open_host", "export"):
        user.window.commands()[command]()
        dialog = user.dialog(FormDialog)
        for field in user.window.findChildren(QWidget):
            for turn in (120, -120) if isinstance(field, QComboBox | QSpinBox) else ():
                value = field.value if isinstance(field, QSpinBox) else field.currentIndex
                was, at = value(), QPointF(5, 5)
                keys = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier
                how = QPoint(), QPoint(0, turn), *keys, Qt.ScrollPhase.NoScrollPhase, False
                QApplication.sendEvent(field, QWheelEvent(at, at, *how))
                assert value() == was, field.accessibleName()
        before = places(dialog, dialog)
        dialog.problem.say("It is wrong. " * 50)
        assert before.items() < places(dialog, dialog).items() and dialog.problem.more.isVisible()
        dialog.reject()
    assert not live.model.source.sent
