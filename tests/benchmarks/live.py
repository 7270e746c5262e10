"""A live window: what it costs at rest, and how it bears a flood. Needs Xvfb."""

import json
import os
import time
from pathlib import Path

import reference
from played import play
from scale import open_window
from support import gpumon, grid_spec
from window import in_own_process, virtual_screen

from gpumon.protocol.commands import Stop
from gpumon.sources.folder import FolderSource

FLOOD_PER_S, FLOOD_S, REST_S = 20_000, 10, 40


def wait(application, seconds):
    from PySide6.QtCore import QTimer

    QTimer.singleShot(round(seconds * 1000), application.exit)
    application.exec()


def rest(path):
    application, window, _ = open_window(path)
    Path(path).with_name("go").touch()
    shares = []
    for show in (window.showNormal, window.showMinimized):
        show()
        wait(application, 8)
        began, used = time.monotonic(), time.process_time()
        wait(application, REST_S)
        shares.append((time.process_time() - used) / (time.monotonic() - began))
    print(json.dumps(shares), flush=True)
    os._exit(0)


def flood(path):
    from PySide6.QtCore import QTimer

    application, _window, view = open_window(path)
    state, ticks, lags = view.model.state, [], []
    wait(application, 2)

    def tick():
        ticks.append(time.monotonic())
        if state.done and not view.model.ended and state.done < state.plan.total:
            lags.append(ticks[-1] - ticks[0] - 2 * state.done / FLOOD_PER_S)
        elif state.done:
            application.exit()

    timer = QTimer(interval=10)
    timer.timeout.connect(tick)
    timer.start()
    Path(path).with_name("go").touch()
    application.exec()
    gaps = sorted(later - each for each, later in zip(ticks, ticks[1:], strict=False))  # noqa: RUF007
    print(json.dumps([state.done, gaps[len(gaps) * 99 // 100], gaps[-1], max(lags)]), flush=True)
    os._exit(0)


def run(folder):
    with virtual_screen():
        share = 3600 / reference.WEEK_S
        sizes = 3600, round(reference.TRIALS * share), round(reference.RECYCLED * share)
        backend, played = play(folder / "rest" / "run", *sizes, per_s=0)
        shown, minimised = json.loads(in_own_process("live", "rest", played.path))
        FolderSource(played).send(Stop())
        backend.wait()
        yield f"a live window takes {shown:.1%} of a core, and {minimised:.1%} when minimised"
        spec = grid_spec(folder, 10**6, "time.sleep(0.25)")
        gpumon("tune", spec, "--workers", 2, "--out", small := folder / "small" / "run", "--detach")
        shown, minimised = json.loads(in_own_process("live", "rest", small))
        gpumon("ctl", small, "stop")
        yield f"with two workers, each timing drawn as it comes: {shown:.1%}, and {minimised:.1%}"
        trials = FLOOD_PER_S * FLOOD_S // 2
        backend, played = play(folder / "flood" / "run", FLOOD_S, trials, 0, FLOOD_PER_S)
        seen, usual_s, longest_s, lag_s = json.loads(in_own_process("live", "flood", played.path))
        backend.wait()
        stored = sum(map(len, FolderSource(played).trial_tables()))
        yield (
            f"at {float((folder / 'flood' / 'rate').read_text()):,.0f} events a second, of "
            f"{trials:,} trials {stored:,} are stored and {seen:,} shown, at most {lag_s:.1f} s "
            f"late; the window answers within {usual_s * 1000:.0f} ms 99% of the time, and "
            f"{longest_s * 1000:.0f} ms at worst"
        )
