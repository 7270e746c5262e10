"""Which of the GPUs that a sweep was given it uses now, and with how many workers each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gpumon.backend.board import Board
from gpumon.backend.policy import WORKERS_A_DEVICE
from gpumon.backend.recorder import Recorder
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep.card import Card
from gpumon.backend.sweep.plan import Plan
from gpumon.errors import GpumonError
from gpumon.protocol.events import Found

PATIENCE_S = 300.0
"""For other programs to give a GPU, or its memory, back."""
_FIRST_PAUSE_S = 10.0
_MAX_PAUSE_S = 600.0
_TEARDOWN_S = 3.0
_IN_USE = "another program is using it"
_REFUSED_ADVICE = (
    "It is tried again now and then, and the sweep fails only if no GPU takes a worker. "
    "`nvidia-smi` or `amd-smi` shows its compute mode, and who holds it."
)


@dataclass
class _Standing:
    refusal: str | None = None
    left_out: str | None = None
    """Why, as last announced."""
    away_until_s: float = 0.0
    pause_s: float = _FIRST_PAUSE_S / 2


class Cards:
    def __init__(
        self, recorder: Recorder, board: Board, gpus: GpuWatch, plan: Plan, is_auto: bool
    ) -> None:
        self._recorder, self._board, self._gpus, self._plan = recorder, board, gpus, plan
        self._is_auto = is_auto
        self._standings: dict[Card, _Standing] = {}
        self._all_refused_s: float | None = None
        self.alike: list[Card] = []
        """Those of the sweep's model. Times from unlike GPUs cannot be ranked together."""
        self.usable: list[Card] = []

    def __iter__(self) -> Iterator[Card]:
        return iter(self._standings)

    def label(self, card: Card) -> str:
        return self._gpus.label(card.gpu) or f"cuda:{card.ordinal}"

    def is_in_use(self, card: Card) -> bool:
        """By another program."""
        known = self._gpus.contended(self._gpus.identify(card.gpu))
        # With no reading, a GPU that was left out stays so.
        return self._standings[card].left_out == _IN_USE if known is None else known

    def choose(self) -> None:
        """Bring ``usable`` up to date, and say what has changed."""
        if not self._standings and self._plan.scouted:
            gpus = enumerate(self._plan.scouted.gpus)
            self._standings = {Card(gpu, ordinal): _Standing() for ordinal, gpu in gpus}
        if not self._standings:
            return
        standings, now_s = self._standings, self._recorder.now()
        busy = {card for card in self if self._is_auto and self.is_in_use(card)}
        best = min(self, key=lambda card: (bool(standings[card].refusal), card in busy))
        known = self._plan.device_name
        model = known if any(card.gpu.name == known for card in self) else best.gpu.name
        self.alike = [card for card in self if card.gpu.name == model]
        willing = [card for card in self.alike if not standings[card].refusal]
        free = [card for card in willing if card not in busy]
        self.usable = [c for c in free if now_s >= standings[c].away_until_s] or free or willing
        for card, standing in standings.items():
            why = None
            if card not in self.alike and card not in busy:
                why = f"it is {card.gpu.name}, whose times cannot be ranked with those of {model}"
            elif card not in self.usable:
                why = _IN_USE
            if not standing.refusal:
                self._announce(card, why)
                if card in busy and why:
                    standing.away_until_s = now_s + standing.pause_s
        self._mind_refusals(now_s)

    def divide(self, workers: int, is_default: bool) -> None:
        """Set each one's quota. By default, none gets more for another's being left out."""
        most = WORKERS_A_DEVICE if is_default else math.ceil(workers / max(1, len(self.usable)))
        # Those that already have workers go first, so that none is moved for nothing.
        order = sorted(self.usable, key=lambda card: -card.quota)
        seats = [card for rank in range(most) for card in order if rank < card.places][:workers]
        for card in self:
            card.quota = seats.count(card)

    def due_for_a_try(self) -> list[Card]:
        now_s, standings = self._recorder.now(), self._standings
        refusing = (card for card in self.alike if standings[card].refusal)
        return [card for card in refusing if now_s >= standings[card].away_until_s]

    def note_opened(self, card: Card) -> None:
        standing = self._standings[card]
        if standing.refusal:
            standing.refusal, standing.away_until_s = None, 0.0
            self._board.withdraw("gpu_refused", self.label(card))
            self._recorder.notice("gpu", f"{self.label(card)} accepts workers again.")

    def note_refused(self, card: Card, pid: int, why: str, lacks_memory: bool) -> None:
        """A worker could not make its context."""
        standing, label, now_s = self._standings[card], self.label(card), self._recorder.now()
        if count := len(card.tenants.keys() - {pid}):
            if lacks_memory:
                card.fit = count
            else:
                card.max_contexts = count
            takes = f"{label} takes only {count} worker{'s' * (count > 1)} at a time"
            self._recorder.notice("gpu", f"{takes}. One more got: {why}", takes)
        elif now_s - card.vacated_s > _TEARDOWN_S:  # else the last context may linger
            why = why.rstrip(".") + ", and another program is using it" * self.is_in_use(card)
            standing.refusal, standing.pause_s = why, min(2 * standing.pause_s, _MAX_PAUSE_S)
            standing.away_until_s = now_s + standing.pause_s
            message = f"{label} refused a worker, and was set aside: {why}."
            evidence = {"gpu": self._gpus.uuid_of(card.gpu), "name": card.gpu.name}
            found = Found(0, "gpu_refused", label, message, _REFUSED_ADVICE, evidence={**evidence})
            self._board.post(found)

    def _announce(self, card: Card, why: str | None) -> None:
        standing, label = self._standings[card], self.label(card)
        if why == standing.left_out:
            return
        standing.left_out = why
        if why is None:
            self._recorder.notice("gpu", f"{label} is used again.")
        elif why == _IN_USE:
            standing.pause_s = min(2 * standing.pause_s, _MAX_PAUSE_S)
            self._recorder.notice("gpu", f"{label} is left out: {why}.", f"{label} left out")
        else:
            message = f"{label} is left out: {why}. Tune for it with --device cuda:{card.ordinal}."
            self._recorder.notice("gpu", message, f"{label} left out")

    def _mind_refusals(self, now_s: float) -> None:
        """A sweep that has been running waits a while for a GPU that was taken from it."""
        self._all_refused_s = None if self.usable else self._all_refused_s or now_s
        if self._all_refused_s and (
            not self._plan.first or now_s - self._all_refused_s > PATIENCE_S
        ):
            refusals = ((self.label(card), each.refusal) for card, each in self._standings.items())
            listed = " ".join(f"{label}: {why}." for label, why in refusals if why)
            raise GpumonError(f"No GPU accepts a worker. {listed}")
