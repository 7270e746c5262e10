"""GPUs, findings and their remedies in the real window."""

import numpy as np
from PySide6.QtCore import QPoint, QPointF, Qt
from PySide6.QtWidgets import QApplication, QPlainTextEdit, QPushButton
from support import GIB, GPU_0, GPU_1, MIB, gpu_spec, grid_spec

from gpumon.findings.kinds import in_words


def test_the_start_page_shows_this_machine_s_gpus_live(drivers, user):
    drivers(
        'gpu 0 name="<b>Big" total=80G used=2G',
        "gpu 1 total=na",
        "gpu 2 vendor=amd temp=na hotspot=na",
    )
    user.open_app()
    gpus = user.window.start_page.gpus
    user.wait(lambda: len(gpus.table.rows) == 3)
    assert user.cells(gpus.table, "GPU") == ["NVIDIA 0", "NVIDIA 1", "AMD 0"]
    assert user.cells(gpus.table, "Memory") == [
        "2 GiB of 80 GiB",
        "shares the host's",
        "0 B of 16 GiB",
    ]
    assert user.cells(gpus.table, "Heat") == ["40 °C", "40 °C", "–"]
    drivers("gpu 0 total=80G used=9G", "gpu 1 total=na", "gpu 2 vendor=amd", "fault 1 error=lost")
    user.wait(
        lambda: (
            user.cells(gpus.table, "Memory")[0] == "9 GiB of 80 GiB" and "lost" in gpus.note.text()
        )
    )


def test_a_leak_has_a_banner_a_forecast_and_a_cap_in_one_click(tmp_path, user):
    dialog = user.new_run_dialog(grid_spec(tmp_path, 10**6, "leak(1); time.sleep(0.05)"))
    user.type(dialog.limits.fields["max_total_bytes"], "4G")
    view = user.start(dialog)
    banner, state = view.findings, view.model.state
    user.wait(lambda: banner.isVisible() and view.timeline.host.cone.found)
    assert banner.message.text().startswith("Worker 1 is growing")
    user.wait(lambda: view.timeline.host.view.viewRange()[0][1] > 1.2 * state.time_s)
    assert view.timeline.host.cone.start.y() in state.curves.get("rss_bytes", "Total").values
    cap_bytes = state.findings["leak", "Workers"].found.remedy.max_rss_bytes
    user.click(banner.cap)
    user.wait(lambda: "will be replaced at" in banner.text)
    assert state.limits.max_rss_bytes == cap_bytes and not banner.cap.isVisible()
    user.click(banner.more)
    details = user.wait(QApplication.activePopupWidget)
    assert "will be replaced at" in details.findChild(QPlainTextEdit).toPlainText()
    user.click(details.findChild(QPushButton))
    assert user.cells(view.results.findings.table, "Kind") == ["leak"]
    view.results.setCurrentWidget(view.results.processes)
    user.wait(lambda: user.cells(view.results.processes, "Trend")[1].startswith("grows"))
    user.click(banner.dismiss)
    assert not banner.isVisible()


def test_a_selected_stretch_lists_the_trials_that_ran_in_it(tmp_path, tune, user):
    run = tune(grid_spec(tmp_path, 5, "leak(30 * (i == 2)); time.sleep(0.3)"), "--workers", 1)
    view = user.open(run)
    plot, results, state = view.timeline.host, view.results, view.model.state

    def at(trial):
        middle_s = (state.trials.starts_s[trial] + state.trials.latest[trial].time_s) / 2
        x = plot.canvas.mapFromScene(plot.view.mapViewToScene(QPointF(middle_s, 0))).x()
        return QPoint(x, 30)

    user.settle()
    user.click(view.timeline.select_button)
    user.qtbot.mousePress(plot.canvas.viewport(), Qt.MouseButton.LeftButton, pos=at(1))
    user.qtbot.mouseRelease(plot.canvas.viewport(), Qt.MouseButton.LeftButton, pos=at(2))
    user.wait(lambda: user.cells(results.trials.table, "Config") == ["i=1", "i=2"])
    results.setCurrentWidget(results.memory)
    causes = results.memory.causes
    user.wait(lambda: user.cells(causes, "Trials") == ["1", "2", "1"])
    assert causes.rows[0].label == "k i=2" and causes.rows[0].left_bytes >= 29 * MIB
    user.click(results.stretch_button)
    results.setCurrentWidget(results.trials)
    assert len(results.trials.table.rows) == 5 and not plot.stretch.isVisible()


def test_the_allocator_is_drawn_as_bands_under_the_driver_s_figure(tmp_path, start, cuda, user):
    cuda("gpu 0 name=H100 total=16G used=2G", "gpu 1 name=H100 total=16G")
    setup = """
    del x
    torch.cuda.empty_cache()
    kept, waiting, cached = take(768), take(2048), take(3072)
    waiting.record_stream(torch.cuda.Stream())
    del waiting, cached
    wait_at("gate")
    """
    view = user.open(start(gpu_spec(tmp_path, 1, setup), "--device", "cuda:0", "--workers", 1))
    plot = view.timeline.gpu
    expected = ["Tensors  1 GiB", "Waiting  2 GiB", "Cache  3 GiB", "Outside  400 MiB"]
    user.wait(lambda: [text for _, text in plot.legend.entries[1:5]] == expected)
    assert plot.focus.currentText() == "GPU 0"
    assert np.nanmax(plot.bands.tops[2]) == 6 * GIB
    view.results.setCurrentWidget(view.results.gpus)
    worker = f"Worker 1 (PID {view.model.state.processes.workers[1].pid})  6.39 GiB"
    expected = ["Used  8.39 GiB of 16 GiB", worker, "Other programs  2 GiB"]
    legend = view.results.gpus.stack.memory.legend
    user.wait(lambda: [text for _, text in legend.entries] == expected)


def test_a_sweep_that_leaks_gpu_memory_is_named_in_the_window_and_held(tmp_path, cuda, user):
    setup = """
    KEPT.append(take(300))
    os.environ["STANDIN_KERNEL_US"] = str(20 + 10 * i)
    time.sleep(0.05 if (HERE / "seen").exists() else 0.7)
    """
    dialog = user.new_run_dialog(gpu_spec(tmp_path, 70, setup))
    dialog.limits.fields["workers"].setValue(0)
    view = user.start(dialog)
    state, rows = view.model.state, view.workers.rows
    for gpu in (GPU_0, GPU_1):
        user.wait(
            lambda gpu=gpu: any(
                worker.gpu == gpu and number in rows and "GPU grows" in rows[number].status.text()
                for number, worker in state.processes.workers.items()
            )
        )
    (tmp_path / "seen").touch()
    user.wait(lambda: state.done > 35)
    user.wait(lambda: not state.is_live)
    assert (state.state, state.trials.statuses) == (
        "finished",
        {"ok": 70},
    ) and cuda.fullest() < 0.95
    assert any(notice.freed_gpu_bytes for notice in state.log.notices)
    for gpu, label in ((GPU_0, "GPU 0"), (GPU_1, "GPU 1")):
        found = state.findings["leak", label].found
        assert found.pid in {trial.pid for trial in state.trials.latest if trial.gpu == gpu}
        assert in_words(found).message.startswith("Worker") and in_words(found).advice.startswith(
            "Live tensors"
        )


def test_many_workers_and_gpus_fit_the_window(tmp_path, start, drivers, user):
    drivers(*(f"gpu {n} used={n + 1}G" for n in range(8)))
    view = user.open(start(grid_spec(tmp_path, 64, "wait_at('gate')"), "--workers", 16))
    legends = view.timeline.host.legend, view.timeline.gpu.legend
    user.wait(lambda: any("16 workers" in text for _, text in legends[0].entries))
    user.wait(lambda: len(legends[1].entries) == 8 and len(view.workers.rows) == 16)
    user.wait(lambda: all(row.compact for row in view.workers.rows.values()))
    assert len(legends[0].entries) <= 4
    assert user.window.minimumSizeHint().height() < 690 and user.window.width() == 1280


def test_a_zoomed_view_follows_a_live_run_until_it_is_moved_away(tmp_path, start, user):
    view = user.open(start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--interval", 0.1))
    timeline, state = view.timeline, view.model.state
    user.wait(lambda: timeline.span_s[1] >= 20)
    timeline.show_span(0, 1)
    timeline.follow()
    user.wait(lambda: 1 < timeline.span_s[0] < state.time_s <= timeline.span_s[1])
    for _ in range(4):
        user.qtbot.keyClick(timeline, Qt.Key.Key_Left)
    left_at = timeline.span_s
    user.wait(lambda: state.time_s > left_at[1] + 1.5)
    assert timeline.span_s == left_at and not timeline.follow_button.isChecked()
