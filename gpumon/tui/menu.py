"""Choosing a restart or a cap. Nothing is sent before Enter, nor anything harmful before a y."""

from gpumon.errors import InputError
from gpumon.protocol.commands import Command
from gpumon.protocol.limits import LIMITS
from gpumon.state.run import RunState
from gpumon.tui.text import TextLine, span, wrap
from gpumon.views import controls

_MOST_SHOWN = 7


class OfferMenu:
    def __init__(self, offers: list[controls.Offer], state: RunState) -> None:
        self._offers, self._state = offers, state
        self._index, self._typed = 0, ""
        self._is_asking = False

    def press(self, key: str, character: str | None) -> Command | None:
        """Raises ``InputError`` for a refusal or a bad value."""
        offer = self._offers[self._index]
        if self._is_asking:
            self._is_asking = False
            if offer.process and offer.process not in self._state.processes.alive:
                raise InputError("That worker has ended already.")
            return offer.command if character in ("y", "Y") else None
        if key in ("up", "down", "tab", "shift+tab"):
            step = 1 if key in ("down", "tab") else -1
            self._index, self._typed = (self._index + step) % len(self._offers), ""
        elif key == "backspace":
            self._typed = self._typed[:-1]
        elif key != "enter":
            if offer.limit and character:  # on a remedy's row, it goes to that limit's own
                self._index = max(n for n, o in enumerate(self._offers) if o.limit == offer.limit)
                self._typed = (self._typed + character)[:30]
        elif offer.limit and self._typed.strip():
            return controls.typed_limit(offer.limit, self._typed, self._state)
        elif offer.command is None:
            raise InputError("Type a value first, or none." if offer.limit else offer.note)
        elif offer.warning:
            self._is_asking = True
        else:
            return offer.command
        return None

    @property
    def takes_text(self) -> bool:
        return self._offers[self._index].limit is not None

    @property
    def keys(self) -> dict[str, str]:
        if self._is_asking:
            return {"y": "yes", "n": "no"}
        count = f" ({self._index + 1} of {len(self._offers)})" * (len(self._offers) > _MOST_SHOWN)
        typing = {"Type": "a value, or none"} if self.takes_text else {}
        return {"Up Down": f"choose{count}", **typing, "Enter": "apply", "Esc": "cancel"}

    def lines(self, width: int) -> list[TextLine]:
        chosen = self._offers[self._index]
        if self._is_asking:
            return [[span(f"{chosen.label}?", "bad")], *wrap(chosen.warning, width)]
        lines, pad = [], max(len(offer.label) for offer in self._offers)
        for offer in self._offers[max(0, self._index + 1 - _MOST_SHOWN) :][:_MOST_SHOWN]:
            is_chosen, is_open = offer is chosen, offer.command or offer.limit
            tone = "chosen" if is_chosen else None if is_open else "muted"
            label = span(f"{'>' if is_chosen else ' '} {offer.label:{pad}} ", tone)
            typed = span(f"  {self._typed}_") if is_chosen and self._typed else None
            lines.append([label, typed or span(f"  {offer.note}", "muted")])
        about = LIMITS[chosen.limit].help(self._state.request.kind) if chosen.limit else ""
        return lines + wrap(about, width, "note")
