"""The reference week, sampled every 10 s, through a real backend and window. Needs Xvfb."""

import json
import os
from pathlib import Path

import psutil
import reference
from played import play
from scale import open_window
from support import MIB, gpumon
from window import in_own_process, virtual_screen


def watch(path):
    application, _window, view = open_window(path)
    state, noted_s = view.model.state, [-1e9]
    with Path(path).with_name("window.csv").open("w") as sizes:

        def note():
            if state.time_s - noted_s[0] >= 300:
                noted_s[0] = state.time_s
                print(
                    state.time_s,
                    psutil.Process().memory_info().rss,
                    sep=",",
                    file=sizes,
                    flush=True,
                )
            if view.model.ended:
                application.exit()

        sizes.write("time_s,window (B)\n")
        view.model.changed.connect(note)
        Path(path).with_name("go").touch()
        application.exec()
    print(state.done, flush=True)
    os._exit(0)


def run(folder):
    with virtual_screen():
        sizes = reference.WEEK_S, reference.TRIALS, reference.RECYCLED
        backend, played = play(folder / "run", *sizes, per_s=10**9, every_s=10)
        yield f"{int(in_own_process('soak', 'watch', played.path)):,} trials were shown"
        backend.wait()
    for name in ("backend", "window"):
        path = folder / f"{name}.csv"
        (verdict,) = json.loads(gpumon("report", path, "--json").stdout)["verdicts"]
        rows = [tuple(map(float, line.split(","))) for line in path.read_text().split("\n")[1:-1]]
        days = [max(size for at_s, size in rows if at_s <= day * 86400) for day in (0.7, 2, 4, 7)]
        mib = ", ".join(f"{size / MIB:.0f}" for size in days)
        yield f"the {name}: {verdict['shape']}; peak RSS by 0.7, 2, 4 and 7 days: {mib} MiB"
