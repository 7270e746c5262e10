"""The view in a terminal: its keys, its redraws, and every way of leaving it."""

import asyncio
import codecs
import contextlib
import functools
import os
import signal
import threading
import time
from types import FrameType
from typing import ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpumon.errors import GpumonError
from gpumon.protocol.commands import Command
from gpumon.tui.text import TextLine
from gpumon.tui.view import WatchView
from gpumon.views.followed import FollowedRun

_EVERY_S, _MOST_REST_S = 1.0, 10.0
_SHARE = 0.005
"""Of a core, for working out frames. A frame that costs more comes less often."""
_ANSWER_S = 20.0
_EXIT_PATIENCE_S = 5.0


class _Lines(Widget):
    """Only the lines that changed are sent to the terminal."""

    lines: list[TextLine] = []  # noqa: RUF012

    def show(self, lines: list[TextLine]) -> None:
        before, self.lines = self.lines, lines
        changed = [y for y, line in enumerate(lines) if before[y : y + 1] != [line]]
        if changed:
            self.refresh(*(Region(0, y, self.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        return Strip(self.lines[y] if y < len(self.lines) else []).simplify()


class WatchApp(App[int]):
    CSS = "Screen { background: ansi_default; color: ansi_default; overflow: hidden; }"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "quit", priority=True),
        Binding("ctrl+z", "suspend_process", priority=True),
    ]

    def __init__(self, run: FollowedRun) -> None:
        super().__init__(ansi_color=True)
        self._followed, self._view, self._canvas = run, WatchView(run), _Lines()
        self._state_lock = threading.Lock()
        self._due_s = self._answered_s = 0.0

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        self._events = asyncio.get_running_loop()
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._leave)
        threading.Thread(target=self._read, daemon=True).start()
        self.app_resume_signal.subscribe(self, lambda _: self._canvas.refresh())
        self.set_interval(_EVERY_S, self._tick)

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_key(self, event: events.Key) -> None:
        if event.key.startswith("alt+"):  # Esc, and a key that came with it over a slow link
            self._press("escape", None)
        elif event.key == "q" and not (self._view.menu and self._view.menu.takes_text):
            self.exit()
        self._press(event.key, event.character if event.is_printable else None)

    def _press(self, key: str, character: str | None) -> None:
        with self._state_lock:
            command = self._view.press(key, character)
        if command:
            self._view.answer = "Sending…", "muted"
            threading.Thread(target=self._send, args=(command,), daemon=True).start()
        self._draw()

    def _tick(self) -> None:
        if not os.isatty(0):  # it was closed, and under nohup or setsid no signal says so
            self._leave(1, None)
        elif self._view.answer[1] == "good" and time.monotonic() > self._answered_s + _ANSWER_S:
            self._view.answer = "", None  # an error stays until the next key
            self._draw()
        elif time.monotonic() >= self._due_s and not self._followed.ended:
            self._draw()

    def _draw(self) -> None:
        began_s = time.thread_time()
        with self._state_lock:
            self._canvas.show(self._view.lines(*self.size))
        rest_s = min((time.thread_time() - began_s) / _SHARE, _MOST_REST_S)
        self._due_s = time.monotonic() + rest_s - _EVERY_S / 2

    def _wake(self) -> None:
        """From another thread. An error in a frame must end the app, as one in a handler does."""
        with contextlib.suppress(RuntimeError):  # it has ended
            self._events.call_soon_threadsafe(self.call_later, self._draw)

    def _read(self) -> None:
        run, shown = self._followed, None
        try:
            for update in run.updates():
                with self._state_lock:
                    run.take(update)
                state = run.state
                outline = (
                    run.standing,
                    run.ended,
                    state.limits,
                    len(state.findings),
                    state.inspections.running,
                )
                if outline != shown:
                    shown = outline
                    self._wake()
        except BaseException as error:
            run.take(GpumonError(f"The run cannot be read further: {error!r}"))
            run.take(None)
            self._wake()

    def _send(self, command: Command) -> None:
        try:
            answer = self._followed.source.send(command)
            self._answered_s, self._view.answer = time.monotonic(), (answer, "good")
        except GpumonError as error:
            self._view.answer = str(error), "bad"
        self._wake()

    def _leave(self, number: int, _: FrameType | None) -> None:
        """Textual would wait for ever for a terminal that has gone, or that takes no output."""
        if not os.isatty(2):
            for output in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        backstop = threading.Timer(_EXIT_PATIENCE_S, os._exit, (128 + number,))
        backstop.daemon = True
        backstop.start()
        self._events.call_soon_threadsafe(self.exit, 128 + number)


def show(run: FollowedRun) -> int:
    """Returns the exit code."""
    for name in ("COLUMNS", "LINES"):  # they would hide a change of size
        os.environ.pop(name, None)
    if os.name == "posix":  # Textual 8.2 dies of a key that is no UTF-8
        from textual.drivers import linux_driver

        lenient = functools.partial(codecs.getincrementaldecoder("utf-8"), "replace")
        vars(linux_driver)["getincrementaldecoder"] = lambda _: lenient
    errors = os.dup(2)
    os.dup2(1, 2)  # Textual draws on stderr, which may have been redirected
    try:
        app = WatchApp(run)
        return app.run(mouse=False) or app.return_code or 0  # the mouse selects text, as ever
    finally:
        os.dup2(errors, 2)
