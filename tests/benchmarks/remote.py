"""The bytes that ssh moves to show the reference week, and to zoom into it."""

import os
import time

import reference
import sshd
from support import wait_for

from gpumon.sources.opening import open_source

MB = 1e6


def first_picture(name, wire):
    """What the real window has asked for, by the time that it has painted the run."""
    from PySide6.QtWidgets import QApplication

    from gpumon.gui import app
    from gpumon.gui.main_window import MainWindow

    if (application := QApplication.instance()) is None:
        app.prepare(application := QApplication([]))
    window, began_s = MainWindow(), time.monotonic()
    window.resize(1280, 720)
    window.show()
    window.show_source(open_source(name))
    model = window.views[0].model
    wait_for(lambda: application.processEvents() or not model.loading, 300)
    window.grab()
    figures = wire.received_bytes, time.monotonic() - began_s
    model.close()
    window.hide()
    return model.state, *figures


def run(folder):
    if sshd.MISSING:
        yield f"skipped: it {sshd.MISSING}"
        return
    os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
    server, path = sshd.shared(), os.environ["PATH"]
    sshd.write_hosts(folder / "far")
    os.environ["PATH"] = f"{server.bin}{os.pathsep}{path}"
    try:
        for share, title in ((0.1, "a tenth of the week"), (1.0, "the week")):
            yield from measure(reference.week(folder, share), title, server.wire)
    finally:
        os.environ["PATH"] = path


def measure(stored, title, wire):
    name, wire.received_bytes = f"box:{stored.path}", 0
    state, moved_bytes, took_s = first_picture(name, wire)
    size_bytes = sum(each.stat().st_size for each in stored.path.rglob("*"))
    yield (
        f"{title}, {size_bytes / MB:,.0f} MB on disk: {moved_bytes / MB:.2f} MB before its first "
        f"picture (target 5 MB), after {took_s:.1f} s with the login"
    )
    source, spike_s = open_source(name), reference.spike_at(round(state.time_s))
    for span, span_s in (("half of it", state.time_s / 2), ("an hour", 3600), ("a minute", 60)):
        wire.received_bytes, began_s = 0, time.monotonic()
        closeup = source.closeup(
            spike_s - span_s / 2, spike_s + span_s / 2, list(state.trials.kernels)
        )
        assert reference.SPIKE_BYTES in (each.peak for each in closeup.series["rss_bytes"].values())
        detail = f"{closeup.bucket_s:.3g} s buckets" if closeup.bucket_s else "every sample"
        yield (
            f"  a zoom to {span}: {wire.received_bytes / MB:.2f} MB "
            f"in {time.monotonic() - began_s:.1f} s, {detail}"
        )
    wire.received_bytes = 0
    count = sum(map(len, source.trial_tables()))
    yield f"  all {count:,} trials: {wire.received_bytes / MB:.1f} MB"
    source.close()
