"""Which of the GPUs that a sweep was given it uses now, and with how many workers each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gpumon.backend.policy import WORKERS_A_DEVICE
from gpumon.backend.recorder import Recorder
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep.card import Card
from gpumon.backend.sweep.plan import Plan
from gpumon.errors import GpumonError
from gpumon.findings.kinds import finding
from gpumon.findings.log import FindingLog
from gpumon.findings.words.gpus import GpuRefused

PATIENCE_S = 300.0
"""For other programs to give a GPU, or its memory, back."""
_FIRST_PAUSE_S = 10.0
_MAX_PAUSE_S = 600.0
_TEARDOWN_S = 3.0

_LeftOut = Literal["in_use", "other_model"] | None


@dataclass
class _CardState:
    refusal: GpuRefused | None = None
    left_out: _LeftOut = None
    """Why, as last announced."""
    away_until_s: float = 0.0
    pause_s: float = _FIRST_PAUSE_S / 2


class Cards:
    def __init__(
        self, recorder: Recorder, findings: FindingLog, gpus: GpuWatch, plan: Plan, is_auto: bool
    ) -> None:
        self._recorder, self._findings, self._gpus, self._plan = recorder, findings, gpus, plan
        self._is_auto = is_auto
        self._states: dict[Card, _CardState] = {}
        self._all_refused_s: float | None = None
        self.alike: list[Card] = []
        """Those of the sweep's model. Times from unlike GPUs cannot be ranked together."""
        self.usable: list[Card] = []

    def __iter__(self) -> Iterator[Card]:
        return iter(self._states)

    def label(self, card: Card) -> str:
        return self._gpus.label(card.gpu) or f"cuda:{card.ordinal}"

    def is_in_use(self, card: Card) -> bool:
        """By another program."""
        known = self._gpus.contended(self._gpus.identify(card.gpu))
        # With no reading, a GPU that was left out stays so.
        return self._states[card].left_out == "in_use" if known is None else known

    def choose(self) -> None:
        """Bring ``usable`` up to date, and say what has changed."""
        if not self._states and self._plan.scouted:
            gpus = enumerate(self._plan.scouted.gpus)
            self._states = {Card(gpu, ordinal): _CardState() for ordinal, gpu in gpus}
        if not self._states:
            return
        states, now_s = self._states, self._recorder.now()
        busy = {card for card in self if self._is_auto and self.is_in_use(card)}
        best = min(self, key=lambda card: (bool(states[card].refusal), card in busy))
        known = self._plan.device_name
        model = known if any(card.gpu.name == known for card in self) else best.gpu.name
        self.alike = [card for card in self if card.gpu.name == model]
        willing = [card for card in self.alike if not states[card].refusal]
        free = [card for card in willing if card not in busy]
        self.usable = [c for c in free if now_s >= states[c].away_until_s] or free or willing
        for card, state in states.items():
            why: _LeftOut = None
            if card not in self.alike and card not in busy:
                why = "other_model"
            elif card not in self.usable:
                why = "in_use"
            if not state.refusal:
                self._announce(card, why, model)
                if card in busy and why:
                    state.away_until_s = now_s + state.pause_s
        self._check_refusals(now_s)

    def divide(self, workers: int, is_default: bool) -> None:
        """Set each one's quota. By default, none gets more for another's being left out."""
        most = WORKERS_A_DEVICE if is_default else math.ceil(workers / max(1, len(self.usable)))
        # Those that already have workers go first, so that none is moved for nothing.
        order = sorted(self.usable, key=lambda card: -card.quota)
        slots = [card for rank in range(most) for card in order if rank < card.places][:workers]
        for card in self:
            card.quota = slots.count(card)

    def due_for_a_try(self) -> list[Card]:
        now_s, states = self._recorder.now(), self._states
        refusing = (card for card in self.alike if states[card].refusal)
        return [card for card in refusing if now_s >= states[card].away_until_s]

    def note_opened(self, card: Card) -> None:
        state = self._states[card]
        if state.refusal:
            state.refusal, state.away_until_s = None, 0.0
            self._findings.withdraw("gpu_refused", self.label(card))
            self._recorder.notice("gpu", f"{self.label(card)} accepts workers again.")

    def note_refused(self, card: Card, pid: int, why: str, lacks_memory: bool) -> None:
        """A worker could not make its context."""
        state, label, now_s = self._states[card], self.label(card), self._recorder.now()
        if count := len(card.tenants.keys() - {pid}):
            if lacks_memory:
                card.fit = count
            else:
                card.max_contexts = count
            takes = f"{label} takes only {count} worker{'s' * (count > 1)} at a time"
            self._recorder.notice("gpu", f"{takes}. One more got: {why}", takes)
        elif now_s - card.vacated_s > _TEARDOWN_S:  # else the last context may linger
            uuid, is_in_use = self._gpus.uuid_of(card.gpu), self.is_in_use(card)
            state.refusal = GpuRefused(label, uuid, card.gpu.name, why, is_in_use)
            state.pause_s = min(2 * state.pause_s, _MAX_PAUSE_S)
            state.away_until_s = now_s + state.pause_s
            self._findings.post(finding(label, state.refusal))

    def _announce(self, card: Card, why: _LeftOut, model: str | None) -> None:
        state, label = self._states[card], self.label(card)
        if why == state.left_out:
            return
        state.left_out = why
        if why is None:
            self._recorder.notice("gpu", f"{label} is used again.")
            return
        if why == "in_use":
            state.pause_s = min(2 * state.pause_s, _MAX_PAUSE_S)
            reason = "another program is using it."
        else:
            reason = f"it is {card.gpu.name}, whose times cannot be ranked with those of {model}. "
            reason += f"Tune for it with --device cuda:{card.ordinal}."
        self._recorder.notice("gpu", f"{label} is left out: {reason}", f"{label} left out")

    def _check_refusals(self, now_s: float) -> None:
        """A sweep that has been running waits a while for a GPU that was taken from it."""
        self._all_refused_s = None if self.usable else self._all_refused_s or now_s
        if self._all_refused_s and (
            not self._plan.first or now_s - self._all_refused_s > PATIENCE_S
        ):
            refusals = filter(None, (each.refusal for each in self._states.values()))
            listed = " ".join(f"{each.label}: {each.why}." for each in refusals)
            raise GpumonError(f"No GPU accepts a worker. {listed}")
