"""The reference week, and a tenth of it, in the real window. Needs Xvfb."""

import json
import os
import statistics
import time

import numpy as np
import reference
from support import MIB
from window import first_picture_s, in_own_process, virtual_screen

from gpumon.__main__ import prepare_process
from gpumon.protocol import metrics

FRAMES = 40
FILTERS = ("attention num_warps=8", "out_of_resources", "block_m=128 m=4096 softmax", "nothing")


def peak_mib():
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def spin(application, until):
    while not until():
        application.processEvents()
        time.sleep(0.001)
    application.processEvents()


def timed_ms(application, action):
    began = time.perf_counter()
    action()
    application.processEvents()
    application.processEvents()  # the first runs a zero timer, and the second the paint it asks for
    return (time.perf_counter() - began) * 1000


def moves(seconds):
    """Zooming in by steps from the whole run to a twentieth, and panning at a half."""
    widths = np.geomspace(seconds * 0.99, seconds / 20, FRAMES // 2)
    zooms = [(seconds / 2 - width / 2, seconds / 2 + width / 2) for width in widths]
    starts = np.linspace(0, seconds / 2, FRAMES // 2)
    return [*zooms, *((start, start + seconds / 2) for start in starts)]


def open_window(path):
    prepare_process()  # as `gpumon open` does
    from gpumon.gui.app import create_application
    from gpumon.gui.main_window import MainWindow
    from gpumon.sources.opening import open_source

    application, window = create_application(), MainWindow()
    window.resize(1280, 720)
    window.show()
    window.show_source(open_source(path))
    window.views[0].results.show_page("Timeline")
    return application, window, window.views[0]


def ours(path):
    from PySide6.QtCore import Qt

    application, _window, view = open_window(path)
    timeline, state, figures = view.timeline, view.model.state, {}
    spin(application, lambda: timeline.host.raster.isVisible() and timeline.times.crowd.isVisible())
    spin(application, lambda: view.model.ended)
    frames = [
        timed_ms(application, lambda s=s: timeline.show_span(*s)) for s in moves(state.time_s)
    ]
    figures["frame_ms"], figures["slowest_frame_ms"] = statistics.median(frames), max(frames)
    spike_s, width_s, waits_s, seen = reference.spike_at(round(state.time_s)), state.time_s, [], []
    while width_s > 50:
        began = time.monotonic()
        timed_ms(
            application, lambda w=width_s: timeline.show_span(spike_s - w / 2, spike_s + w / 2)
        )
        spin(application, lambda: not timeline.detail.is_waiting)
        timeline.draw()
        waits_s.append(time.monotonic() - began)
        worker = [line.name for line in timeline.host._lines].index("Worker 7")
        seen.append(np.nanmax(timeline.host.raster.highs[worker]) == reference.SPIKE_BYTES)
        width_s /= 3
    times_s = np.array(timeline.host._lines[worker].series.times_s)
    is_raw = np.diff(times_s[abs(times_s - spike_s) < 25]).max() < 1.01
    figures |= {
        "spikes": f"{sum(seen)} of {len(seen)}",
        "raw": bool(is_raw),
        "wait_s": max(waits_s),
    }
    figures["plots_mib"] = peak_mib()
    tab, began = view.results.trials, time.monotonic()
    view.results.setCurrentWidget(tab)
    spin(application, lambda: len(tab.table.rows) == state.done)
    figures["listed_s"] = time.monotonic() - began
    columns = [n for n in range(len(tab.table.columns)) if not tab.table.isColumnHidden(n)]
    sorts = [
        timed_ms(application, lambda n=n, order=order: tab.table.sortByColumn(n, order))
        for n in columns
        for order in Qt.SortOrder
    ]
    tab.table.sortByColumn(4, Qt.SortOrder.AscendingOrder)
    filters = [timed_ms(application, lambda t=t: tab.filter.setText(t)) for t in (*FILTERS, "")]
    figures |= {"sort_ms": max(sorts), "filter_ms": max(filters), "peak_mib": peak_mib()}
    print(json.dumps(figures), flush=True)
    os._exit(0)


def theirs(path):
    """The same 73 memory curves, every sample, with pyqtgraph's peak downsampling and clipping."""
    import pyqtgraph as pg

    from gpumon.protocol.events import SegmentBegan
    from gpumon.sources.opening import open_source
    from gpumon.state.run import RunState

    state = RunState(reference.REQUEST)
    for event in open_source(path).events(trials=False):
        if not isinstance(event, SegmentBegan):
            state.apply(event)
    application, plot = pg.mkQApp(), pg.PlotWidget()
    plot.resize(1240, 330)
    plot.setDownsampling(auto=True, mode="peak")
    plot.setClipToView(True)
    for index, series in enumerate(
        (*state.curves.of(metrics.RSS).values(), *state.curves.of(metrics.GPU_USED).values())
    ):
        x, y = np.frombuffer(series.times_s), np.frombuffer(series.values)
        plot.plot(x, y, pen=pg.mkPen(pg.intColor(index), width=1), connect="finite")
    plot.setYRange(0, state.host.peak_total_bytes)
    plot.show()
    timed_ms(application, lambda: None)
    frames = [
        timed_ms(application, lambda s=s: plot.setXRange(*s, padding=0))
        for s in moves(state.time_s)
    ]
    print(json.dumps(statistics.median(frames)), flush=True)
    os._exit(0)


def on_disk(folder, readings):
    def size(pattern):
        return sum(path.stat().st_size for path in folder.path.glob(pattern))

    samples, curves = size("segments/*.samples.parquet"), size("segments/*.curves")
    return (
        f"{samples / readings:.2f} bytes a sample, and {(samples + curves) / readings:.2f} with "
        f"the curves for zooming; the whole folder is {size('**/*.*') / MIB:.0f} MiB"
    )


def run(folder):
    for share in (0.1, 1):
        week, name = reference.week(folder, share), "a week" if share == 1 else "a tenth"
        times_s = first_picture_s(week.path, folder)
        yield f"{name}: first picture {statistics.median(times_s):.2f} s (max {max(times_s):.2f})"
        with virtual_screen():
            yield f"{name}: {on_disk(week, reference.WEEK_S * share * 100)}"
            got = json.loads(in_own_process("scale", "ours", week.path))
            peer_ms = json.loads(in_own_process("scale", "theirs", week.path))
            yield (
                f"{name}: a frame takes {got['frame_ms']:.1f} ms (slowest "
                f"{got['slowest_frame_ms']:.0f}), {peer_ms / got['frame_ms']:.1f} times faster "
                f"than pyqtgraph's peak downsampling ({peer_ms:.0f} ms)"
            )
            yield (
                f"{name}: the spike shows at {got['spikes']} zooms; raw samples reached: "
                f"{got['raw']}; detail comes within {got['wait_s']:.1f} s"
            )
            yield (
                f"{name}: trials listed in {got['listed_s']:.1f} s; slowest sort "
                f"{got['sort_ms']:.0f} ms, slowest filter {got['filter_ms']:.0f} ms"
            )
            yield (
                f"{name}: peak RSS {got['plots_mib']:.0f} MiB with the plots, "
                f"{got['peak_mib']:.0f} MiB with every trial listed"
            )
