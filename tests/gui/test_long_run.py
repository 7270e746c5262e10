"""A run with sealed segments in the real window: zooming, listing, selecting and the keys."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import reference
from PySide6.QtCore import QPointF, Qt

from gpumon.gui.plots.raster import line_pixels
from gpumon.protocol.events import Trial

SECONDS, TRIALS = 9000, 3000
EVENTS = list(reference.events(SECONDS, TRIALS, 300, workers=7, gpus=1))
ALL = [each for each in EVENTS if isinstance(each, Trial)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return reference.store(tmp_path_factory.mktemp("long") / "run", EVENTS, 1_000_000)


@pytest.fixture
def view(user, stored):
    view = user.open(SimpleNamespace(folder=stored, path=stored.path))
    user.wait(lambda: view.model.ended and view.timeline.host.raster.isVisible())
    assert view.model.state.trials.forgotten > 2000
    return view


def test_zooming_in_reaches_every_sample_and_the_spike_is_always_drawn(user, view):
    timeline, spike_s = view.timeline, reference.spike_at(SECONDS)
    host = timeline.host
    assert np.nanmax(host.raster.highs[1:]) == reference.SPIKE_BYTES
    assert "Worker 7" in host.describe(QPointF(spike_s, reference.SPIKE_BYTES))
    timeline.show_span(spike_s - 20, spike_s + 20)
    user.wait(lambda: timeline.detail.closeup and "Worker 7" in host.curves)
    timeline.draw()
    times_s, values = host.curves["Worker 7"].points
    assert np.diff(times_s).max() < 1.01 and values.max() == reference.SPIKE_BYTES
    in_view = [each.time_s for each in ALL if abs(each.time_s - spike_s) < 20]
    assert list(timeline.times._in_view[0]) == in_view


def test_sealed_trials_are_sorted_filtered_and_shown_in_full(user, view):
    tab = view.results.trials
    view.results.setCurrentWidget(tab)
    user.wait(lambda: len(tab.table.rows) == TRIALS)
    tab.table.sortByColumn(4, Qt.SortOrder.AscendingOrder)
    user.type(tab.filter, "SOFTMAX num_warps=8 m=512")
    wanted = [
        (each.outcome.time_ms or np.inf, number)
        for number, each in enumerate(ALL, 1)
        if (each.candidate.kernel, each.candidate.config["num_warps"]) == ("softmax", 8)
        and each.candidate.shape["M"] == 512
    ]
    assert user.cells(tab.table, "Trial") == [f"{number:,}" for _, number in sorted(wanted)]
    user.click_row(tab.table, 0)
    trial = ALL[min(wanted)[1] - 1]
    user.wait(lambda: view.model.selected_trial == trial)
    assert f"{trial.outcome.resources.registers} registers" in tab.details.toPlainText()
    view.results.show_page("Timeline")
    user.wait(view.timeline.times.ring.isVisible)
    tab.table.sortByColumn(4, Qt.SortOrder.DescendingOrder)
    assert tab.table.selected() == min(wanted)[1] - 1 and view.model.selected_trial == trial


def test_a_winner_leads_to_its_trial(user, view):
    winner = view.model.state.trials.winners()[0].trial
    view.model.select_like(winner)
    user.wait(lambda: view.model.selected_trial == winner)
    assert view.model.selected_number == ALL.index(winner) + 1


def test_the_parameter_that_matters_most_comes_first_and_leads_to_its_best_trial(user, view):
    tab = view.results.parameters
    view.results.setCurrentWidget(tab)
    first, *_ = user.wait(lambda: tab.panels.parameters)
    assert (first.name, tab.group.currentText()) == ("BLOCK_M", "matmul M=512 N=1024")
    assert [level.value for level in first.levels] == ["16", "32", "64", "128", "256"]
    mine = [each for each in ALL[::24] if each.candidate.config["BLOCK_M"] == 16]
    best = min(mine, key=lambda each: each.outcome.time_ms or np.inf)
    assert first.levels[0].trials == len(mine)
    assert first.levels[0].quartiles_ms[0] == pytest.approx(best.outcome.time_ms)
    tab.panels.repaint()
    user.qtbot.keyClick(tab.panels, Qt.Key.Key_Return)
    user.wait(lambda: view.model.selected_trial == best)


def test_the_keys_zoom_pan_and_select_a_stretch_of_sealed_trials(user, view):
    timeline, key = view.timeline, Qt.Key
    whole_s = timeline.span_s[1]
    for each in (key.Key_Plus, key.Key_Plus, key.Key_Left, key.Key_Return):
        user.qtbot.keyClick(timeline, each)
    assert view.model.stretch == pytest.approx((whole_s * 5 / 16, whole_s * 9 / 16))
    start_s, end_s = view.model.stretch
    during = [each for each in ALL if each.time_s >= start_s and each.time_s - 0.7 <= end_s]
    user.wait(lambda: len(view.results.trials.table.rows) == len(during))
    view.results.setCurrentWidget(memory := view.results.memory)
    memory.topics.select(memory.topics.rows[-1])
    causes = memory.causes
    user.wait(lambda: causes.rows)
    counted = sum(cause.trials for cause in causes.rows if not cause.values)
    assert counted == sum(each.outcome.footprint is not None for each in during)
    for each in (key.Key_Escape, key.Key_Home):
        user.qtbot.keyClick(timeline, each)
    assert (view.model.stretch, timeline.span_s) == (None, (0, whole_s))


def test_the_axis_gives_round_times_of_day(view):
    axis = view.timeline.times.time_axis
    axis.shows_clock = True
    axis.follow([(0, time.mktime((2026, 3, 2, 9, 58, 20, 0, 0, -1))), (400, 0)])
    ((step_s, ticks),) = axis.tickValues(0, 300, 300)
    assert axis.tickStrings(ticks, 1, step_s) == ["10:00", "10:02"]


def test_the_first_line_is_in_front_and_an_unknown_draws_nothing():
    tops = np.array([[0, np.nan, 9], *[[1, 1, -5]] * 40])
    bottoms = np.array([[1, np.nan, 9], *[[2, 1, 0]] * 40])
    pixels = line_pixels(tops, bottoms, ["#000001", *["#000002"] * 40], 4)
    assert (pixels & 0xFF).tolist() == [[1, 0, 2], [1, 2, 0], [2, 0, 0], [0, 0, 0]]
