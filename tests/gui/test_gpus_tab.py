"""Eight GPUs and 50 shapes in the real window, and who is on each GPU on the start page."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import eight_gpus
import numpy as np
import pytest
from PySide6.QtCore import QEvent, QObject, Qt
from small_runs import stored, trial
from support import GIB, grid_spec

from gpumon.gui.plots.times_plot import TimesPlot
from gpumon.protocol.records import Outcome
from gpumon.state.run import RunState

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("runs") / "eight", *eight_gpus.events())


def legend(plot):
    return [text for _, text in plot.legend.entries]


def test_the_leaking_gpu_is_in_front_and_each_tells_its_story_on_one_time_axis(run, user):
    view = user.open(run)
    view.results.show_page("GPUs")
    stack = view.results.gpus.stack
    tiles, memory, (load, _, power) = stack.tiles, stack.memory, stack.gauges

    def choose(index):
        middle = tiles.visualItemRect(tiles.item(index)).center()
        user.qtbot.mouseClick(tiles.viewport(), Qt.MouseButton.LeftButton, pos=middle)
        user.wait(lambda: stack.name.text() == f"GPU {index}")

    user.wait(lambda: stack.name.text() == "GPU 5" and memory.view.height() > 140)
    assert tiles.currentItem().text().startswith("GPU 5, leaked 1.76 TiB/h, peak 57 of 80 GiB")
    assert tiles.count() == 8 and tiles.verticalScrollBar().maximum() == 0
    assert legend(memory)[2:] == ["Worker 6  53 GiB", "Worker 14  4 GiB"]
    assert len({colour for colour, _ in memory.legend.entries[2:]}) == 2
    assert not memory.marks.marked.notices  # they are of other GPUs' workers
    choose(2)
    assert legend(memory)[-1] == "Other programs  20 GiB"
    assert list(np.nanmax(memory.areas.tops, axis=1) / GIB) == [4, 8, 8, 28, 28]
    choose(3)
    assert legend(memory)[2:] == ["Worker 4  3 GiB", "Owner unknown"]
    choose(6)
    assert (legend(load), legend(power)) == (
        ["peak 90%", "Throttled: heat"],
        ["peak 400 W of 700 W"],
    )
    stack.show_span(70, 90)
    user.wait(lambda: legend(load) == ["peak 90%"])
    choose(7)
    assert legend(power) == ["not reported"] and not power.canvas.isVisible()
    view.results.show_page("Timeline")
    user.wait(lambda: view.timeline.host.view.viewRange()[0] == [70, 90])
    assert legend(view.timeline.gpu)[1].endswith("leaked 1.76 TiB/h")
    assert legend(view.timeline.gpu)[2].startswith("7 other GPUs")


def test_a_busy_timeline_has_few_labels_and_kernel_times_can_be_chosen_or_relative(run, user):
    view = user.open(run)
    view.results.show_page("Timeline")
    host, plot = view.timeline.host, view.timeline.times
    user.wait(lambda: [*host.marks.boxes] == ["Worker 3: crashed", "max RSS × 100"])
    assert not any(a.intersects(b) for a, b in itertools.combinations(host.marks.boxes.values(), 2))
    notice, _ = host.marks.marked.labels(slice(10, 50))[-1]
    assert (notice.time_s, host.marks.marked.first_like(notice, slice(10, 50))) == (48, 10)
    assert legend(host)[1] == "Total  6 GiB (shared pages count once)"

    def plotted():
        return sorted(np.round(10 ** plot._in_view[1], 6))

    user.click(plot.relative)
    user.wait(lambda: plotted() == [1] * 50 + [3] * 50)
    user.click(plot.relative)
    picker = plot.picker
    picker.menu().popup(picker.pos())
    user.type(picker.search, "kernel1 n=1", enter=True)
    best_ms = eight_gpus.best_ms(10)
    user.wait(lambda: plotted() == pytest.approx([best_ms, 3 * best_ms], rel=1e-4))
    assert (picker.text(), legend(plot)) == ("1 of 50 shapes", ["kernel1 n=1", "best time"])
    picker.menu().popup(picker.pos())
    picker.search.clear()
    user.click_row(picker.table, 1)
    user.wait(lambda: legend(plot)[:2] == ["kernel1 n=1", "kernel0 n=10"] and len(plotted()) == 4)
    user.click(picker.everything)
    user.wait(lambda: len(plotted()) == 100)
    picker.menu().hide()


def test_one_click_on_a_gpu_s_user_attaches_to_its_job_or_opens_its_run(
    tmp_path, drivers, start, user
):
    script = tmp_path / "<b>train&.py"
    script.write_text("import os\nprint(os.fork() or '', end='', flush=True)\nos.read(0, 1)")
    drivers("gpu 0", "gpu 1")
    sweep = start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--workers", 1, "--device", "cpu")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", '"$0" "$1"; :', sys.executable, script], **pipes) as job:
        child = int(job.stdout.read1())
        worker = sweep.until(lambda state: state.processes.workers).processes.workers[1].pid
        drivers("gpu 0", "gpu 1", f"proc 0 pid={child} mem=3G", f"proc 1 pid={worker} mem=1G")
        rows = user.window.start_page.gpus.users
        user.wait(lambda: len(rows) == 2 and all(row.links[0].isVisible() for row in rows))
        assert rows[0].links[0].text() == "<b>train&&.py · 3 GiB"
        user.click(rows[0].links[0])
        state = user.loaded().model.state
        assert state.request.job.name == script.name and state.request.job.pid != child
        user.wait(
            lambda: (
                [s.last for s in state.curves.holders([*state.gpus.cards, ""][0]).values()]
                == [3 * GIB]
            )
        )
        user.window.tabs.setCurrentWidget(user.window.start_page)
        user.click(rows[1].links[0])
        assert user.loaded().model.source.origin.place == str(sweep.path)


def test_a_live_plot_repaints_only_its_end_and_misses_nothing(prepared, qtbot):
    state, plot = RunState(eight_gpus.REQUEST), TimesPlot()
    qtbot.addWidget(plot)
    plot.resize(800, 200)
    with qtbot.waitExposed(plot):
        plot.show()
    regions, screen = [], plot.screen()

    class Paints(QObject):
        def eventFilter(self, watched, event):
            regions.extend([event.rect()] if event.type() == QEvent.Type.Paint else [])
            return False

    plot.canvas.viewport().installEventFilter(Paints(plot))
    for second in range(1, 40):
        outcome = Outcome("failed") if second % 7 == 0 else Outcome("ok", 2 + (-1) ** second, 0, 9)
        state.apply(trial(second, outcome))
        regions.clear()
        plot.draw(state, 0, 50)
        qtbot.waitUntil(lambda: bool(regions))
    assert min(each.left() for each in regions) > 500
    qtbot.waitUntil(lambda: screen.grabWindow(plot.winId()).toImage() == plot.grab().toImage())


def test_a_run_that_an_earlier_release_sealed_has_its_shapes_too(tmp_path, user):
    user.window.open_each([str(shutil.copytree(DATA / "format-2", tmp_path / "old"))])
    view = user.loaded()
    view.results.show_page("Timeline")
    plot, state = view.timeline.times, view.model.state
    user.click(plot.relative)
    user.wait(lambda: plot._floors and plot._in_view.shape[1] == state.done == 1000)
    assert not any(state.curves.dots.tags) and len(set(plot._in_view[4])) == 2
