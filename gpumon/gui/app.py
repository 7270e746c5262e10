"""Starting the Qt application."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence

from PySide6.QtCore import QObject, Qt, QTimer, QtMsgType, qInstallMessageHandler
from PySide6.QtGui import QIcon
from PySide6.QtWidgets import QApplication

from gpumon.errors import InputError
from gpumon.gui.kit import theme
from gpumon.gui.main_window import MainWindow
from gpumon.gui.preflight import explain_failure
from gpumon.runlog.source import Source
from gpumon.sources import remote
from gpumon.units import printable


def _exit_if_fatal(kind: QtMsgType, _context: object, _message: str) -> None:
    if kind == QtMsgType.QtFatalMsg:  # Qt aborts as soon as this returns
        print(f"gpumon: {explain_failure('')}", file=sys.stderr, flush=True)
        os._exit(1)


def create_application() -> QApplication:
    qInstallMessageHandler(_exit_if_fatal)
    application = QApplication(["gpumon"])
    qInstallMessageHandler(None)
    prepare(application)
    return application


def prepare(application: QApplication) -> None:
    application.setApplicationName("gpumon")
    application.setDesktopFileName("gpumon")
    application.setWindowIcon(QIcon(str(theme.RESOURCES / "icon.svg")))
    application.setStyle("Fusion")
    theme.follow_choice(application)
    _collect_garbage_on_this_thread(application)
    sys.setswitchinterval(0.0005)  # a frame waits for the lock many times while a thread reads


def _collect_garbage_on_this_thread(owner: QObject) -> None:
    """Python collects on whichever thread allocates, and Qt crashes if that deletes a widget."""

    def collect() -> None:
        counts, thresholds = gc.get_count(), gc.get_threshold()
        if counts[0] > thresholds[0]:
            gc.collect(0 if counts[1] < 10 else 1 if counts[2] < 100 else 2)

    gc.disable()
    timer = QTimer(owner, interval=1000)
    timer.timeout.connect(collect)
    timer.start()


def run_app(names: Sequence[str], start: Callable[[], Source] | None) -> int:
    """The exit code is that of bad input if one of ``names`` could not be opened."""
    application = create_application()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C closes the window, and runs go on
    gc.freeze()  # modules are most of the heap, and no collection need ever walk them
    remote.prompt_in_window()
    window = MainWindow()
    problems: list[str] = []

    def complain(problem: str) -> None:
        problems.append(problem)
        print(f"gpumon: {printable(problem)}", file=sys.stderr, flush=True)

    if start:
        window.show_launched(start())
    for name in names:  # first, so that the start page never begins to look for GPUs
        window.open_as_one([name]).failed.connect(complain, Qt.ConnectionType.SingleShotConnection)
    window.show()
    return application.exec() or (InputError.exit_code if problems else 0)
