"""How soon the window is up, and how soon a timing is on it. Needs Xvfb and xdotool."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from support import GPUMON, write_spec

BARE_PLOT = "import pyqtgraph as pg; plot = pg.plot([1, 2], title='bare plot'); pg.exec()"
SPEC = """
import numpy as np
ENDED = {}

@gpumon.kernel(space={"i": range(10**6)})
def k(config, shape, device):
    while ENDED:
        note("ended", "%d %f" % ENDED.popitem())
    a = np.ones((200, 200))
    def run():
        a @ a
        ENDED[config["i"]] = time.monotonic()
    return run
"""
TIMINGS = 600


@contextlib.contextmanager
def virtual_screen(pixels_in=None):
    command = ["Xvfb", "-noreset", "-displayfd", "1", "-screen", "0", "1440x900x24"]
    command += ["-fbdir", pixels_in] if pixels_in else []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        screen = {"DISPLAY": f":{int(server.stdout.readline())}", "QT_QPA_PLATFORM": "xcb"}
        try:
            with mock.patch.dict(os.environ, screen):
                yield
        finally:
            server.terminate()


def in_own_process(module, function, *arguments):
    """What it prints. Its arguments arrive as text."""
    code = f"import sys, {module}; {module}.{function}(*sys.argv[1:])"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output(
        [sys.executable, "-c", code, *map(str, arguments)], env=environment
    )


def first_picture_s(path, scratch):
    """Five times, from the start of `gpumon open` until the screen has the summary's curves."""
    from gpumon.gui.kit.theme import LIGHT

    times_s = []
    for _ in range(5):
        with virtual_screen(scratch):
            screen = np.memmap(Path(scratch, "Xvfb_screen0"), np.uint32, "r")[
                -1440 * 750 : -1440 * 620
            ]
            began = time.monotonic()
            with subprocess.Popen([*GPUMON, "open", path]) as process:
                while np.count_nonzero(screen & 0xFFFFFF == int(LIGHT.selection[1:], 16)) < 1000:
                    assert process.poll() is None and time.monotonic() < began + 60
                    time.sleep(0.02)
                times_s.append(time.monotonic() - began)
                process.terminate()
    return times_s


def seconds_until_shown(command, title):
    search = ["xdotool", "search", "--onlyvisible", "--name", f"^{title}$"]
    began = time.monotonic()
    with subprocess.Popen(command) as process:
        while subprocess.run(search, capture_output=True, check=False).returncode:
            assert process.poll() is None, f"{title} ended before it showed"
            time.sleep(0.01)
        elapsed_s = time.monotonic() - began
        process.terminate()
    return elapsed_s


def print_delays(folder):
    """From a candidate's last timed call, in its worker, to the end of the frame with its dot."""
    from PySide6.QtCore import QEvent, QObject, QTimer

    from gpumon.gui.app import create_application
    from gpumon.gui.main_window import MainWindow
    from gpumon.launch.starting import start_run
    from gpumon.protocol.commands import Stop
    from gpumon.protocol.records import Request
    from gpumon.sources.connection import send_command, wait_until_ended

    application, window = create_application(), MainWindow()
    window.show()
    window.show_launched(
        start_run(Request(str(write_spec(folder, SPEC)), sys.executable, "/")).feed
    )
    view, shown_at = window.views[0], []

    def frame_done(count):
        shown_at.extend([time.monotonic()] * (count - len(shown_at)))
        if count >= TIMINGS + 10:
            application.exit()

    class Frames(QObject):
        def eventFilter(self, watched, event):
            if event.type() == QEvent.Type.Paint:
                count = view.timeline.times._in_view.shape[1]
                QTimer.singleShot(0, lambda: frame_done(count))
            return False

    view.timeline.times.canvas.viewport().installEventFilter(frames := Frames())
    application.exec()
    send_command(view.model.source.folder, Stop())
    wait_until_ended(view.model.source.folder)
    ended = dict(line.split() for line in Path(folder, "ended").read_text().splitlines())
    for trial, at in zip(view.model.state.trials.latest[:TIMINGS], shown_at, strict=False):
        print((at - float(ended[str(trial.candidate.config["i"])])) * 1000)
    del frames


def run(folder):
    with virtual_screen():
        pairs = [
            (
                seconds_until_shown(GPUMON, "gpumon"),
                seconds_until_shown([sys.executable, "-c", BARE_PLOT], "bare plot"),
            )
            for _ in range(7)
        ]
        ours, bare = map(statistics.median, zip(*pairs, strict=True))
        yield f"up in {ours:.2f} s: {ours / bare:.2f} of a bare pyqtgraph plot ({bare:.2f} s)"
        printed = in_own_process("window", "print_delays", folder)
    delays = sorted(map(float, printed.split()))
    yield (
        f"a timing is on screen in {statistics.median(delays):.0f} ms (median of {len(delays)}); "
        f"99% within {delays[len(delays) * 99 // 100]:.0f} ms, the slowest {delays[-1]:.0f} ms"
    )
