"""From a choice of files, a folder or a host's run, to a tab that waits for it or says why not."""

import contextlib
import functools
import os
import time
from pathlib import Path

from PySide6.QtCore import QMimeData, Qt, QTimer, Signal
from PySide6.QtWidgets import QFileDialog, QWidget

from gpumon.gui.kit import settings
from gpumon.gui.kit.background import in_background
from gpumon.gui.kit.layouts import Spring, hbox, vbox
from gpumon.gui.kit.widgets import button, label
from gpumon.runlog.home import runs_called
from gpumon.runlog.source import Source
from gpumon.sources.opening import open_sources
from gpumon.sources.remote import split_name
from gpumon.units import format_duration


def short_name(names: list[str]) -> str:
    host, place = split_name(names[0]) or ("", names[0])
    first = (f"{host}:" if host else "") + (Path(place).name or place)
    return first + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def lasting(name: str) -> str:
    """A name that means the same from any folder."""
    is_script = name.endswith((".py", ".sh")) and runs_called(name)  # a job has its script's name
    return str(Path(name).absolute()) if os.path.lexists(name) and not is_script else name


def _open_all(runs: list[list[str]]) -> list[Source]:
    with contextlib.ExitStack() as on_failure:
        sources = [
            on_failure.enter_context(contextlib.closing(open_sources(each))) for each in runs
        ]
        on_failure.pop_all()
    return sources


def close_all(sources: list[Source]) -> None:
    for source in sources:
        source.close()


def dropped_names(data: QMimeData) -> list[str]:
    return [url.toLocalFile() for url in data.urls() if url.isLocalFile()]


def ask_files(parent: QWidget) -> list[str]:
    names, _ = QFileDialog.getOpenFileNames(parent, "Open", settings.text("folder"))
    return _chosen(names)


def ask_folder(parent: QWidget) -> list[str]:
    name = QFileDialog.getExistingDirectory(parent, "Open a run's folder", settings.text("folder"))
    return _chosen([name] if name else [])


def _chosen(names: list[str]) -> list[str]:
    if names:
        settings.remember("folder", str(Path(names[0]).parent))
    return names


class OpeningPage(QWidget):
    """Stands in a tab while runs are opened. Each run is the names of its sources."""

    opened = Signal(list)
    failed = Signal(str)
    close_asked = Signal()

    def __init__(self, runs: list[list[str]]) -> None:
        super().__init__()
        self._runs = runs
        self.names = [name for names in reversed(runs) for name in names]
        self._began_s = 0.0
        self.title = label("", "title", wrap=True)
        self.problem = label("", "error", wrap=True)
        self.problem.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._hint = label("", "muted", wrap=True)
        self.again = button("Try again", self.start, "primary")
        self.leave = button("Cancel", self.close_asked.emit)
        texts = (self.title, self.problem, self._hint)
        for each in texts:
            each.setAlignment(Qt.AlignmentFlag.AlignCenter)
        buttons = hbox(Spring(), self.again, self.leave, Spring())
        column = QWidget(maximumWidth=680)
        vbox(Spring(2), *texts, buttons, Spring(3), of=column, spacing=14)
        hbox(column, of=self)
        self._clock = QTimer(self, interval=1000)
        self._clock.timeout.connect(self._tick)

    def start(self) -> None:
        self._began_s = time.monotonic()
        self._show(f"Opening {short_name(self.names)}…")
        self._clock.start()
        read = functools.partial(_open_all, self._runs)
        in_background(self, read, self.opened.emit, self._fail, close_all)

    def _tick(self) -> None:
        self._hint.setText(format_duration(round(time.monotonic() - self._began_s)))

    def _fail(self, problem: str) -> None:
        self._clock.stop()
        self._show(f"Cannot open {short_name(self.names)}", problem)
        self.failed.emit(problem)

    def _show(self, title: str, problem: str = "") -> None:
        self.title.setText(title)
        self.problem.setText(problem[:1500])
        self._hint.setText("")
        self.leave.setText("Close" if problem else "Cancel")
        self.problem.setVisible(bool(problem))
        self.again.setVisible(bool(problem))
