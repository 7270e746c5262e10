"""Following a run that this command started, to its end."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from gpumon.cli.open_app import show_window
from gpumon.cli.options import check_viewer, print_detached
from gpumon.cli.stopping import is_attended, wants_finals
from gpumon.cli.tables import print_result
from gpumon.errors import GpumonError, InputError
from gpumon.findings.log import terminal_line
from gpumon.launch.parts import listed_id
from gpumon.launch.starting import Launched
from gpumon.protocol.commands import Stop
from gpumon.protocol.events import Began, Event, Notice, Planned, StateChanged
from gpumon.runlog.source import Origin, Source
from gpumon.state.run import RunState
from gpumon.units import format_clock, format_size, printable
from gpumon.views import wording

_PLAIN_LINE_EVERY_S = 10.0
_REDRAW_EVERY_S = 0.25
_DETACH_PATIENCE_S = 15.0
_UNSAID = ("start_failed", "retry")
_SAID_EARLY = ("changed", "reuse", "warm_start", "gpu", "disk", "shortage", "moved", "frozen")
"""Even before the plan is known."""
_ROUTINE = ("start", "finish", "stop", "restart", "retire")
"""From many shards, these would bury the rest."""


class _Display:
    """A progress bar on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bar = Progress(
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            auto_refresh=False,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("", total=None)
        self._next_line_s = time.monotonic() + 2
        self._text, self._next_draw_s = "", 0.0

    def __enter__(self) -> "_Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        self.__exit__()
        yield
        self.__enter__()

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def show(self, state: RunState) -> None:
        failed = state.trials.failed
        parts = [
            wording.count_done(state),
            format_size(state.host.total_bytes) if state.request.job else "",
            f"{failed:,} failed" if failed else "",
            "paused" if state.state == "paused" else wording.outlook(state),
        ]
        text = " · ".join(filter(None, parts))
        total = 1 if state.plan and not state.request.job else None
        self._bar.update(self._task, description=text, completed=state.share_done(), total=total)
        if not self._bar.disable and text != self._text and time.monotonic() >= self._next_draw_s:
            self._text, self._next_draw_s = text, time.monotonic() + _REDRAW_EVERY_S
            self._bar.refresh()
        if self._bar.disable and state.plan and time.monotonic() >= self._next_line_s:
            self._next_line_s = time.monotonic() + _PLAIN_LINE_EVERY_S
            self.say(f"{format_clock(state.time_s)}  {text}")


def _news(event: Event, state: RunState) -> str | None:
    if isinstance(event, Notice) and event.kind == "died":  # the command's last words say it
        return None
    if isinstance(event, Notice) and event.series is not None:
        finding = state.findings.get((event.kind, event.series))
        return terminal_line(event, finding.found if finding else None)
    if isinstance(event, Notice) and event.kind not in _UNSAID:
        return event.message
    if isinstance(event, StateChanged) and state.is_live:
        return state.log.notices[-1].message
    return None


def _is_finding(event: Event) -> bool:
    return isinstance(event, Notice) and event.series is not None


class _Interrupts:
    """Ctrl-C stops the run. In a terminal it first offers the finals, which another one ends."""

    def __init__(self, send: Callable[[Stop], object], at_once: bool) -> None:
        """``at_once`` is whether a signal's handler may call ``send``."""
        self._send, self._at_once = send, at_once
        self._count, self._answered, self._may_offer = 0, 0, False
        signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, number: int, _: FrameType | None) -> None:
        self._count += 1
        if self._count > 1 or not self._may_offer:
            signal.signal(number, signal.SIG_DFL)  # the next one ends this viewer at once
            if self._at_once:
                self._answered = self._count
                self._send(Stop())

    def attend(self, state: RunState, display: _Display) -> None:
        if (count := self._count) == self._answered:
            self._may_offer = state.lacks_finals and is_attended()
        elif state.is_live:
            self._answered = count
            with display.hidden():
                after_finals = count == 1 and wants_finals(state, lambda: self._count > 1)
            self._send(Stop(after_finals=after_finals))


def start_and_watch(start: Callable[[], Launched], detach: bool, gui: bool) -> int:
    check_viewer(detach, gui)
    if gui:
        return show_window(start=lambda: start().feed)
    launched = start()

    def terminate(number: int, _: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        launched.pipe.send(Stop("gpumon received SIGTERM."))

    signal.signal(signal.SIGTERM, terminate)
    interrupts = _Interrupts(launched.pipe.send, at_once=True)
    folder = launched.feed.folder
    state = RunState(folder.meta.request)
    detach_by_s = time.monotonic() + _DETACH_PATIENCE_S
    is_ours = announced = False  # a resumed run replays what earlier backends recorded
    with _Display() as display:
        for batch in launched.feed.batches():
            if batch.state:
                state.become(batch.state)
            for event in batch.events:
                state.apply(event)
                is_ours |= isinstance(event, Began) and event.pid == launched.pid
                if is_ours and isinstance(event, Planned) and not announced:
                    announced = True
                    how = "Watching {}, {}" if state.request.job else "Tuning {} on {}"
                    display.say(f"{how.format(event.name, event.device_name)}, in {folder.path}")
                elif (announced or (is_ours and _is_finding(event))) and (
                    news := _news(event, state)
                ):
                    display.say(f"{format_clock(event.time_s)}  {news}")
                elif is_ours and isinstance(event, Notice) and event.kind in _SAID_EARLY:
                    display.say(event.message)
            if detach and state.is_live and (announced or time.monotonic() > detach_by_s):
                break
            interrupts.attend(state, display)
            display.show(state)
        else:
            state.lose_backend()
    if not is_ours and not (detach and state.is_live):
        raise GpumonError(f"The backend could not start. See {folder.backend_log}")
    if detach and _has_started(state):
        print_detached(listed_id(folder))
        return 0
    if folder.is_deleted() and not state.request.job:
        print_result(launched.feed.origin, state)
        raise GpumonError(state.status.reason or f"{launched.feed.origin.place} was deleted.")
    return _conclude(launched.feed.origin, state)


def follow(start: Callable[[], Source], detach: bool, gui: bool) -> int:
    """For a sweep that runs elsewhere. Ctrl-C stops it, and any other end leaves it going."""
    check_viewer(detach, gui)
    if gui:
        return show_window(start=start)
    with contextlib.closing(start()) as source:
        state = _wait_for_plan(source) if detach else _show_until_ended(source)
        if detach and _has_started(state):
            origin = source.origin
            print_detached(origin.id if origin.id and origin.is_listed else origin.place)
            return 0
        return _conclude(source.origin, state)


def _has_started(state: RunState) -> bool:
    return state.state in ("running", "paused", "finished") and not state.status.bad_input


def _wait_for_plan(source: Source) -> RunState:
    """Only once the spec has loaded is it known whether a resume is refused. Shards may queue."""
    state, until_s = RunState(source.request), time.monotonic() + _DETACH_PATIENCE_S
    if source.request.is_parent:
        return state
    for batch in source.batches():
        batch.apply_to(state)
        is_planned = state.plan and state.began and state.plan.time_s > state.began.time_s
        if (batch.current and is_planned) or time.monotonic() > until_s:
            return state
    state.lose_backend()
    return state


def _show_until_ended(source: Source) -> RunState:
    state, link, standing = RunState(source.request), None, ""
    told: int | None = None
    with _Display() as display:
        interrupts = _Interrupts(lambda stop: display.say(source.send(stop)), at_once=False)
        display.say(f"Following {source.origin.place}. Ctrl-C stops the sweep.")
        for batch in source.batches():
            batch.apply_to(state)
            interrupts.attend(state, display)
            for notice in state.log.notices_after(told) if told is not None else []:
                is_routine = state.parts and notice.kind in _ROUTINE
                if not is_routine and (news := _news(notice, state)):
                    display.say(f"{format_clock(notice.time_s)}  {news}")
            told = state.log.notice_count if batch.current else None
            if batch.link != link:
                display.say((link := batch.link) or "Connected again.")
            if (now := wording.count_parts(state)) != standing and state.is_live:
                display.say(standing := now)
            display.show(state)
    state.lose_backend()
    return state


def _conclude(origin: Origin, state: RunState) -> int:
    if state.status.bad_input:
        raise InputError(state.status.reason)
    if state.done or state.request.job:
        print_result(origin, state)
    if state.request.job:
        if state.state not in ("finished", "stopped"):
            raise GpumonError(state.status.reason)
        return 0
    advice = f"To continue it: gpumon resume {origin.handle}"
    if state.state == "stopped":
        click.echo(f"Stopped. {advice}", err=True)
    elif state.state != "finished":
        reason = state.status.reason or f"It is {state.state}."
        raise GpumonError(f"{reason}\n{advice}" if state.plan or state.parts else reason)
    elif not state.done and state.request.part is not None:
        click.echo(state.status.reason, err=True)
    elif not state.trials.statuses.get("ok", 0):
        raise GpumonError("No candidate worked.")
    return 0
