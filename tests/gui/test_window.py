"""The real window against a real backend."""

import json

import numpy as np
import psutil
import pytest
from PySide6.QtCore import QPointF, Qt
from PySide6.QtWidgets import QApplication, QLabel
from support import MIB, Run, grid_spec, reached, write_spec

from gpumon.gui.dialogs.new_run import NewRunDialog
from gpumon.gui.kit import theme
from gpumon.gui.plots.marks import mark_label


def drawn(plot, name):
    curve = plot.curves.get(name)
    values = np.array([]) if curve is None else curve.points[1]
    return values[~np.isnan(values)]


def dots(view):
    return view.timeline.times.crowd.dots.shape[1]


def test_new_run_then_start_shows_real_timings_and_memory(user, no_gpu, drivers):
    view = user.start(user.new_run_dialog())
    user.wait(lambda: dots(view) >= 3 and view.workers.rows)
    user.wait(lambda: drawn(view.timeline.host, "Worker 1").max() > 100 * MIB)
    assert user.window.windowTitle() == "cpu_suite – gpumon"
    user.wait(lambda: view.header.state.text() == "running")
    assert Run(view.model.source.folder.path).backend.ppid() == psutil.Process().pid
    gpu = view.timeline.gpu
    user.wait(lambda: "No GPU" in gpu.legend.entries[0][1])
    user.wait(lambda: gpu.height() < view.timeline.host.height() / 4)
    view.results.show_page("Best")
    assert user.cells(view.results.best, "Kernel")[0] == "blocked_matmul"


def test_rss_climbs_falls_at_a_restart_and_stays_under_a_cap(user, tmp_path):
    view = user.run(grid_spec(tmp_path, 10**6, "leak(10)\nif i == 14: wait_at('gate')"))
    host, state = view.timeline.host, view.model.state
    user.wait(lambda: drawn(host, "Worker 1").max(initial=0) > 150 * MIB)
    user.click(view.workers.rows[1].restart)
    user.wait(lambda: "restart pending" in view.workers.rows[1].status.text())
    user.click(view.header.pause)
    user.wait(lambda: view.header.pause.text() == "Continue")
    (tmp_path / "gate").touch()
    user.wait(lambda: drawn(host, "Worker 1")[-1] < 50 * MIB)
    notices = host.marks.marked.notices
    (restart,) = user.wait(lambda: [each for each in notices if each.kind == "restart"])
    assert mark_label(restart).startswith("Worker 1: restart on request, freed 1")

    user.type(view.workers.max_rss, "80m", enter=True)
    user.wait(lambda: view.workers.max_rss.text() == "80 MiB")
    user.click(view.header.pause)
    user.wait(lambda: sum("80 MiB cap" in each.message for each in notices) >= 2)
    assert max(trial.rss_bytes for trial in state.trials.latest[15:]) < 92 * MIB
    user.click(view.header.stop)
    user.answer("Time the finalists")
    user.wait(lambda: view.header.state.text() == "stopped")
    assert [winner.retimed for winner in state.trials.winners()] == [True]
    assert sorted(t.candidate.config["i"] for t in state.trials.latest) == list(
        range(len(state.trials.latest))
    )


def test_the_workers_panel_resizes_the_pool_and_restarts_now(user, tmp_path):
    view = user.run(grid_spec(tmp_path, 9, "wait_at('gate')"))
    panel = view.workers
    user.wait(lambda: panel.rows and panel.rows[1].candidate.text() == "k i=0")
    user.qtbot.keyClick(panel.limits.fields["workers"], Qt.Key.Key_Up)
    user.wait(lambda: 2 in panel.rows and panel.rows[2].candidate.text() == "k i=1")
    old = {process.pid for process in view.model.state.processes.workers.values()}
    panel.restart_all.menu().actions()[1].trigger()
    user.wait(
        lambda: len({each.pid for each in view.model.state.processes.workers.values()} - old) == 2
    )


@pytest.mark.parametrize(("text", "why"), [("lots", "not a size"), ("2M", "a fresh worker")])
def test_a_bad_cap_is_refused_and_taken_out_of_its_field(user, tmp_path, text, why):
    view = user.run(grid_spec(tmp_path, 1, "wait_at('gate')"))
    user.wait(lambda: view.model.state.plan)
    user.type(view.workers.max_rss, text, enter=True)
    user.wait(view.refusal.isVisible)
    assert why in view.refusal.message.text()
    user.wait(lambda: view.workers.max_rss.text() == "")


def test_a_run_that_is_kept_going_is_found_when_the_app_opens_again(user, tmp_path):
    view = user.run(grid_spec(tmp_path, 6, "if i == 3: wait_at('gate')"))
    user.wait(lambda: dots(view) == 3)
    assert not user.close_window("Cancel")
    assert user.close_window("Keep running")
    user.open_app()
    runs = user.window.start_page.runs
    user.wait(lambda: runs.rows)
    assert user.cells(runs, "State") == ["running"]
    user.click_row(runs, 0)
    user.click(user.window.start_page.buttons["open"])
    user.loaded()
    user.wait(lambda: dots(user.view) == 3 and user.view.header.state.text() == "running")
    (tmp_path / "gate").touch()
    user.wait(lambda: user.view.header.state.text() == "finished")
    user.view.results.setCurrentWidget(user.view.results.trials)
    table = user.view.results.trials.table
    user.wait(lambda: user.cells(table, "Config") == [f"i={i}" for i in range(6)])
    assert user.window.close()


def test_closing_can_stop_the_run(user, tmp_path):
    view = user.run(grid_spec(tmp_path, 1, "wait_at('gate')"))
    assert user.close_window("Stop")
    assert Run(view.model.source.folder.path).finish().state == "stopped"


def test_when_the_backend_dies_the_window_keeps_what_it_has_and_can_resume(user, tmp_path):
    view = user.run(grid_spec(tmp_path, 6, "if i == 3: wait_at('gate')"))
    reached(tmp_path, "gate")
    run = Run(view.model.source.folder.path)
    user.wait(lambda: dots(view) == 3)
    run.backend.kill()
    user.wait(lambda: view.header.state.text() == "interrupted")
    user.wait(lambda: "The backend died" in view.banner.text)
    user.wait(view.header.pause.isHidden)
    assert view.model.state.done == 3
    (tmp_path / "gate").touch()
    user.click(view.header.resume)
    user.wait(lambda: user.view.header.state.text() == "finished")
    user.view.results.show_page("Timeline")
    user.wait(lambda: (dots(user.view), len(user.window.views)) == (6, 1))
    user.wait(lambda: not user.view.banner.isVisible())
    run.assert_each_once(6)


def test_the_dialog_names_bad_input_and_keeps_what_was_typed(user, tmp_path):
    dialog = user.new_run_dialog(tmp_path / "missing.py")
    user.type(dialog.limits.fields["max_rss_bytes"], "8 gigs")
    user.click(dialog.verb)
    assert "missing.py: No such file" in dialog.problem.message.text()
    user.type(dialog.spec, grid_spec(tmp_path, 50))
    user.click(dialog.verb)
    assert dialog.problem.message.text().startswith("Max RSS: '8 gigs' is not a size")
    for field, text in (
        (dialog.limits.fields["max_rss_bytes"], "8G"),
        (dialog.limits.fields["max_tasks"], 2),
        (dialog.trials, 3),
    ):
        user.type(field, text)
    model = user.start(dialog).model
    user.wait(lambda: model.ended)
    limits = model.state.limits
    assert (limits.max_rss_bytes, limits.max_tasks, len(model.state.trials.latest)) == (
        8 << 30,
        2,
        3,
    )


def test_a_broken_spec_shows_its_file_and_line_and_can_be_tried_again(user, tmp_path):
    spec = tmp_path / "spec.py"
    spec.write_text("x = 1\nraise ValueError('<b>no</b>')\n")
    view = user.run(spec)
    user.wait(view.edit_button.isVisible)
    assert view.banner.message.text() == f"{spec}:2: ValueError: <b>no</b>"
    user.click(view.edit_button)
    dialog = user.wait(
        lambda: [d for d in user.window.findChildren(NewRunDialog) if d.isVisible()]
    )[0]
    assert dialog.spec.text() == str(spec)
    dialog.reject()
    grid_spec(tmp_path, 2)
    user.click(view.header.resume)
    user.wait(lambda: user.view.header.state.text() == "finished")


def test_each_gpu_gets_a_curve(user, tmp_path, start, drivers):
    drivers("gpu 0 name=First used=1G", "gpu 1 name=Second used=3G")
    gpu = user.open(start(grid_spec(tmp_path, 1, "wait_at('gate')"))).timeline.gpu
    user.wait(lambda: len(drawn(gpu, "GPU 0: First")) and len(drawn(gpu, "GPU 1: Second")))
    assert (drawn(gpu, "GPU 0: First")[-1], drawn(gpu, "GPU 1: Second")[-1]) == (1 << 30, 3 << 30)
    user.wait(gpu.canvas.isVisible)


@pytest.fixture
def finished(user, tmp_path, tune):
    body = """
    @gpumon.kernel(space={"ms": [9, 1, 0, 30], "tag": ["<img src=a-long-name.png>"]})
    def k(config, shape, device):
        print("hello <i>there</i>")
        return lambda: time.sleep(1 / (1000 / config["ms"]))
    """
    return user.open(tune(write_spec(tmp_path, body), "--workers", 1))


def test_trials_sort_filter_and_show_their_details(user, finished, tmp_path):
    finished.results.setCurrentWidget(tab := finished.results.trials)
    user.wait(lambda: len(tab.table.rows) == 4)
    tab.table.sortByColumn(4, Qt.SortOrder.AscendingOrder)
    assert user.cells(tab.table, "Trial") == ["2", "1", "4", "3"]
    user.type(tab.filter, "failed zerodiv")
    assert user.cells(tab.table, "Status") == ["failed"]
    user.click_row(tab.table, 0)
    assert "ZeroDivisionError" in tab.details.toPlainText()
    assert "spec.py" in tab.details.toPlainText()
    tab.save_reproducer(tmp_path / "one.py")
    user.wait((tmp_path / "one.py").exists)
    assert "'ms': 0" in (tmp_path / "one.py").read_text()


def test_clicking_a_dot_selects_its_trial(user, finished):
    plot, trial = finished.timeline.times, finished.model.state.trials.latest[1]
    user.settle()
    point = QPointF(trial.time_s, np.log10(trial.outcome.time_ms))
    assert "ms=1 " in plot.describe(point)
    position = plot.canvas.mapFromScene(plot.view.mapViewToScene(point))
    user.qtbot.mouseClick(plot.canvas.viewport(), Qt.MouseButton.LeftButton, pos=position)
    assert (finished.results.trials.table.selected(), finished.model.selected_trial) == (1, trial)


def test_the_plots_zoom_together(user, finished):
    timeline = finished.timeline
    finished.model.state.time_s = 100
    timeline.draw()
    timeline.host.view.setXRange(10, 20, padding=0)
    timeline.host.view.sigRangeChangedManually.emit([True, False])
    user.wait(lambda: timeline.times.view.viewRange()[0] == [10, 20])
    user.click(timeline.show_all_button)
    user.wait(lambda: timeline.times.view.viewRange()[0][1] >= 100)
    assert timeline.host.view.viewRange()[0] == timeline.times.view.viewRange()[0]


def test_winners_are_copied(user, finished):
    finished.results.show_page("Best")
    triton, as_json = finished.results.copy_buttons
    user.click(triton)
    assert QApplication.clipboard().text().startswith("triton.Config({'ms': 1, ")
    user.click(as_json)
    assert json.loads(QApplication.clipboard().text())[0]["config"]["ms"] == 1
    assert user.window.toast.text() == "Copied the winners."


def test_a_job_s_text_stays_text(user, finished):
    finished.results.setCurrentWidget(finished.results.output)
    assert "worker 1: hello <i>there</i>" in finished.results.output.toPlainText()
    for label in finished.findChildren(QLabel):
        assert label.textFormat() == Qt.TextFormat.PlainText
    finished.results.show_page("Best")
    best = finished.results.best.model()
    assert "&lt;img" in best.index(0, 2).data(Qt.ItemDataRole.ToolTipRole)


def test_the_dark_theme_reaches_the_plots(user, finished, qapp):
    canvas = finished.timeline.host.canvas
    try:
        theme.apply(qapp, theme.DARK)
        user.wait(lambda: canvas.backgroundBrush().color().name() == theme.DARK.surface)
    finally:
        theme.apply(qapp, theme.LIGHT)
