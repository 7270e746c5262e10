"""The whole screen as lines, and what each key does to it."""

import os
import sys

from rich.console import Console
from rich.text import Text

from gpumon.errors import InputError
from gpumon.findings.words.inspections import refusal
from gpumon.protocol.commands import Command, Continue, Inspect, Pause
from gpumon.protocol.records import Remedy
from gpumon.tui import pages
from gpumon.tui.menu import OfferMenu
from gpumon.tui.text import TextLine, fit, span, wrap
from gpumon.views import controls, history
from gpumon.views.colours import STATE_TONES
from gpumon.views.followed import FollowedRun

_NAMES = [*pages.PAGES]
_END = sys.maxsize


def header(run: FollowedRun, width: int) -> TextLine:
    standing, name = run.standing, span(run.name, "strong")
    has_alarm = run.is_live and any(f.tone == "bad" for f in history.findings(run.state, True))
    tone = "bad" if has_alarm and not run.is_cut_off else STATE_TONES.get(standing)
    progress = span(" · ".join(filter(None, run.progress())))
    return [
        *fit([name], min(name.cell_length, width // 3)),
        span(f"  {standing}  ", tone),
        progress,
    ]


def print_frame(run: FollowedRun, width: int, height: int) -> None:
    """It leaves a line for the shell's prompt."""
    console = Console(force_terminal=os.isatty(1), soft_wrap=True)
    for line in (header(run, width), *pages.overview(run, width, height - 2, has_keys=False)):
        text = Text.assemble(*((each.text, each.style or "") for each in fit(line, width)))
        text.rstrip()
        console.print(text)


class WatchView:
    def __init__(self, run: FollowedRun) -> None:
        self.run = run
        self.menu: OfferMenu | None = None
        self.answer: tuple[str, str | None] = "", None
        """To the last command, with its tone."""
        self._page, self._top, self._last_top, self._room = _NAMES[0], 0, 0, 1

    def press(self, key: str, character: str | None = None) -> Command | None:
        """Returns what the run is to be sent."""
        self.answer = "", None
        try:
            if self.menu and key == "escape":
                self.menu = None
            elif self.menu:
                if command := self.menu.press(key, character):
                    self.menu = None
                    self._check_link()
                    return command
            elif key in ("r", "c", "i", "p"):
                return self._control(key)
            else:
                self._move(key)
        except InputError as error:
            self.answer = str(error), "bad"
        return None

    def _check_link(self) -> None:
        run = self.run
        if run.is_cut_off or run.loading:
            raise InputError(f"Nothing was sent. {run.link or 'The run is still being read.'}")
        if not run.takes_commands:
            raise InputError("This run is not live, so it takes no commands.")

    def _control(self, key: str) -> Command | None:
        self._check_link()
        state = self.run.state
        if key == "p":
            return Continue() if state.state == "paused" else Pause()
        if key == "i":
            if why_not := refusal(state, state.inspections.running):
                raise InputError(why_not)
            return Inspect()
        found = history.pressing(state, is_live=True)
        remedy = (found and found[0].found.remedy) or Remedy()
        if key == "c":
            self.menu = OfferMenu(controls.caps(state, remedy), state)
        else:
            self.menu = OfferMenu(controls.restarts(self.run.name, state, remedy), state)
        return None

    def _move(self, key: str) -> None:
        at = _NAMES.index(self._page)
        turns = {"tab": at + 1, "right": at + 1, "shift+tab": at - 1, "left": at - 1, "escape": 0}
        turns |= {str(n + 1): n for n in range(len(_NAMES))}
        steps = {"down": 1, "j": 1, "pagedown": self._room, "space": self._room, "end": _END}
        steps |= {"up": -1, "k": -1, "pageup": -self._room, "home": -_END}
        if key in turns:
            self._page = _NAMES[turns[key] % len(_NAMES)]
            self._top = _END if self._page in pages.LOGS else 0
        elif key in steps:
            top = max(0, min(self._top, self._last_top) + steps[key])
            self._top = _END if top >= self._last_top > 0 else top

    def _keys(self) -> dict[str, str]:
        if self.menu:
            return self.menu.keys
        run, keys = self.run, {}
        if run.takes_commands:
            pause = "continue" if run.state.state == "paused" else "pause"
            keys = {"r": "restart", "c": "cap", "i": "inspect", "p": pause}
        keys |= {f"1-{len(_NAMES)}": "page"} | ({"j k": "scroll"} if self._last_top else {})
        return keys | {"q": "leave" if run.is_live else "quit"}

    def lines(self, width: int, height: int) -> list[TextLine]:
        """A menu or an answer covers the page's last lines, so that nothing moves."""
        self._room = room = max(1, height - 3)
        draw, when_empty = pages.PAGES[self._page]
        page = draw(self.run, width, room) or [[span(when_empty, "muted")]]
        self._last_top = max(0, len(page) - room)
        top = min(self._top, self._last_top)
        body = [*page[top : top + room], *[[]] * room][:room]
        over = self.menu.lines(width) if self.menu else []
        if over := over + wrap(self.answer[0], width, self.answer[1]):
            body[-len(over) - 1 :] = [[span("─" * width, "muted")], *over][-room:]
        tabs, keys = [], []
        for n, name in enumerate(_NAMES, 1):
            tab = span(f"{n} {name}", "chosen" if name == self._page else "muted")
            tabs += [span(" " * (n > 1) * (1 + (width > 90))), tab]
        for key, does in self._keys().items():
            keys += [span(key, "strong"), span(f" {does}  ")]
        where = f"{top + room} of {len(page)}" if self._last_top and not self.menu else ""
        foot = [*fit(keys, max(0, width - len(where))), span(where, "muted")]
        return [fit(line, width) for line in (header(self.run, width), tabs, *body, foot)]
