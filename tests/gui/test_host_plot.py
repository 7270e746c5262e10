"""The host plot's legend."""

from support import GIB

from gpumon.gui.plots.host_plot import HostPlot
from gpumon.protocol import metrics
from gpumon.protocol.events import Sample
from gpumon.protocol.records import Request
from gpumon.state.run import RunState


def test_each_labelled_metric_without_a_curve_is_in_the_legend_unless_zero(
    prepared, qtbot, monkeypatch
):
    added = (
        metrics.HostMetric("locked_bytes", metrics.JOB, label="Locked"),
        metrics.HostMetric("open_files", metrics.JOB, label="Files"),
        metrics.HostMetric("dirty_bytes", metrics.JOB, label="Dirty"),
        metrics.HostMetric("cache_bytes", metrics.JOB, label="Cache", is_plotted=True),
    )
    monkeypatch.setattr(metrics, "OF_HOST", (*metrics.OF_HOST, *added))
    figures = {
        metrics.SWAP: 2 * GIB,
        "locked_bytes": GIB,
        "open_files": 1200,
        "dirty_bytes": 0,
        "cache_bytes": 3 * GIB,
    }
    values = {name: {metrics.JOB: value} for name, value in figures.items()}
    state = RunState(Request("spec.py", "", ""))
    state.apply(Sample(1, {metrics.RSS: {"p1": GIB}, **values}))
    qtbot.addWidget(plot := HostPlot())
    plot.draw(state, 0, 2)
    texts = [text for _, text in plot.legend.entries]
    assert texts[1:4] == ["In swap  2 GiB", "Locked  1 GiB", "Files  1,200"]
    assert texts.count("Cache  3 GiB") == 1 and not any("Dirty" in text for text in texts)
