"""The Summary tab, and the health of runs on the start page."""

import reference
from PySide6.QtWidgets import QApplication, QLabel, QToolButton
from small_runs import stored, timed, trial

from gpumon.protocol import events as p
from gpumon.protocol.records import Outcome
from gpumon.runlog.folder import Summary
from gpumon.runlog.home import create_run

CONFIG = {f"A_LONG_PARAMETER_{n}": n for n in range(14)}
STRIDES = {f"stride_{n}": 512 for n in range(25)}


def test_a_summary_fits_the_window_whole_and_leads_to_its_evidence(user, tmp_path):
    winners = [
        timed(n, f"kernel_{n % 5}", 1.0, config=CONFIG, shape=STRIDES | {"n": n})
        for n in range(1, 11)
    ]
    crash = trial(11, Outcome("crashed", error="<b>it</b> " + "x" * 300, signal="SIGSEGV"))
    leak = p.Found(12, "leak", "Workers", "It leaks.")
    results = user.open(stored(tmp_path / "a run", *winners, crash, leak), tab=None).results
    summary = results.summary
    user.wait(lambda: summary.isVisible() and summary.widget().width() <= summary.width())
    (config, *_) = (each for each in summary.findChildren(QLabel) if "_13=13" in each.text())
    user.wait(lambda: config.height() >= config.heightForWidth(config.width()))
    assert config.height() >= 2 * config.fontMetrics().height()
    assert config.width() > config.fontMetrics().horizontalAdvance("A_LONG_PARAMETER_13=13")

    def press(text, nth=0):
        results.show_page("Summary")
        [each for each in summary.findChildren(QToolButton) if each.text() == text][nth].click()

    press("Copy")
    assert QApplication.clipboard().text() == f"gpumon export '{tmp_path}/a run' -o winners.py"
    press("All 11 kernels and shapes")
    best = results.best
    assert results.currentWidget() is best
    assert user.cells(best, "Shape")[9].endswith("=512 n=10 …")
    user.wait(lambda: best.horizontalScrollBar().maximum() == 0)
    assert best.rowHeight(0) > 4 * best.fontMetrics().height()
    press("Show", 0)
    assert results.tab == "Timeline"
    press("Show", 1)
    assert user.view.model.selected_trial == crash and results.trials.isVisible()


def test_the_start_page_is_green_only_for_a_healthy_run(user):
    hung, healthy = create_run(reference.REQUEST), create_run(reference.REQUEST)
    hung.write_summary(Summary("running", health="hung", level="alarm", message="It stands."))
    healthy.write_summary(Summary("running", health="healthy"))
    runs = user.window.start_page.runs
    with open(hung.lock()), open(healthy.lock()):  # noqa: PTH123
        runs.list_again()
        user.wait(lambda: user.cells(runs, "Health") == ["healthy", "hung"])
        assert user.cells(runs, "What happened") == ["", "It stands."]
        state = next(column for column in runs.columns if column.header == "State")
        assert [*map(state.tone, runs.rows)] == ["good", "bad"]
