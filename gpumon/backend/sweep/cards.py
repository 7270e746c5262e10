"""Which of the GPUs that a sweep was given it uses now, and with how many workers each."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator

from gpumon.backend.context import RunContext
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep.card import Card, LeftOut
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.worker import Worker
from gpumon.errors import GpumonError
from gpumon.findings.kinds import finding
from gpumon.findings.words.gpus import GpuRefused

PATIENCE_S = 300.0
"""For other programs to give a GPU, or its memory, back."""
_TEARDOWN_S = 3.0
_WORKERS_A_DEVICE = 2
"""So that one compiles while the other is timed."""
_UNTIMED_WORKERS = 8

Quotas = dict[Card | None, int]
"""By GPU. None is the one device that is no GPU, or is not known yet."""


class Cards:
    def __init__(self, context: RunContext, gpus: GpuWatch, plan: Plan) -> None:
        self._recorder, self._findings = context.recorder, context.findings
        self._gpus, self._plan = gpus, plan
        self._is_auto = context.request.device == "auto"
        self._all_refused_s: float | None = None
        self._last_cards: dict[int, Card | None] = {}
        """By worker number, so that a successor takes its predecessor's GPU."""
        self.all: list[Card] = []
        self.alike: list[Card] = []
        """Those of the sweep's model. Times from unlike GPUs cannot be ranked together."""
        self.usable: list[Card] = []

    def label(self, card: Card) -> str:
        return self._gpus.label(card.gpu) or f"cuda:{card.ordinal}"

    def is_in_use(self, card: Card) -> bool:
        """By another program."""
        known = self._gpus.contended(self._gpus.identify(card.gpu))
        # With no reading, a GPU that was left out stays so.
        return card.left_out == "in_use" if known is None else known

    def choose(self) -> None:
        """Bring ``usable`` up to date, and say what has changed."""
        if not self.all and self._plan.scouted:
            self.all = [Card(gpu, ordinal) for ordinal, gpu in enumerate(self._plan.scouted.gpus)]
        if not self.all:
            return
        now_s = self._recorder.now()
        busy = {card for card in self.all if self._is_auto and self.is_in_use(card)}
        best = min(self.all, key=lambda card: (bool(card.refusal), card in busy))
        known = self._plan.device_name
        model = known if any(card.gpu.name == known for card in self.all) else best.gpu.name
        self.alike = [card for card in self.all if card.gpu.name == model]
        willing = [card for card in self.alike if not card.refusal]
        free = [card for card in willing if card not in busy]
        self.usable = [card for card in free if now_s >= card.away_until_s] or free or willing
        for card in self.all:
            why: LeftOut = None
            if card not in self.alike and card not in busy:
                why = "other_model"
            elif card not in self.usable:
                why = "in_use"
            if not card.refusal:
                self._announce(card, why, model)
                if card in busy and why:
                    card.away_until_s = now_s + card.pause_s
        self._check_refusals(now_s)

    def default_workers(self) -> int:
        gpus = max(1, len(self.alike))
        is_timed = self._plan.device not in ("target", "interpreter")
        wanted = _WORKERS_A_DEVICE * gpus if is_timed else _UNTIMED_WORKERS
        return max(gpus, min(wanted, len(os.sched_getaffinity(0))))

    def divide(self, wanted: int, allowed: int | None) -> Quotas:
        """Set each GPU's quota. By default, none gets more for another's being left out."""
        workers = min(wanted, allowed or wanted)
        if not self.alike:
            return {None: workers}
        is_default = wanted == self.default_workers()
        most = _WORKERS_A_DEVICE if is_default else math.ceil(workers / max(1, len(self.usable)))
        # Those that already have workers go first, so that none is moved for nothing.
        order = sorted(self.usable, key=lambda card: -card.quota)
        slots = [card for rank in range(most) for card in order if rank < card.places][:workers]
        for card in self.all:
            card.quota = slots.count(card)
        return {card: card.quota for card in self.all}

    def vacancies(
        self, active: dict[int, Worker], quotas: Quotas
    ) -> Iterator[tuple[int, Card | None]]:
        counts = Counter(worker.card for worker in active.values())
        for number in (each for each in itertools.count(1) if each not in active):
            short = [card for card, quota in quotas.items() if counts[card] < quota]
            if not short or counts.total() >= sum(quotas.values()):
                return
            last = self._last_cards.get(number)
            card = self._last_cards[number] = min(short, key=lambda c: (c is not last, counts[c]))
            counts[card] += 1
            yield number, card

    def due_for_a_try(self) -> list[Card]:
        now_s = self._recorder.now()
        return [card for card in self.alike if card.refusal and now_s >= card.away_until_s]

    def note_opened(self, card: Card) -> None:
        if card.refusal:
            card.refusal, card.away_until_s = None, 0.0
            self._findings.withdraw("gpu_refused", self.label(card))
            self._recorder.notice("gpu", f"{self.label(card)} accepts workers again.")

    def note_refused(self, card: Card, pid: int, why: str, lacks_memory: bool) -> None:
        """A worker could not make its context."""
        label, now_s = self.label(card), self._recorder.now()
        if count := len(card.tenants.keys() - {pid}):
            if lacks_memory:
                card.fit = count
            else:
                card.max_contexts = count
            takes = f"{label} takes only {count} worker{'s' * (count > 1)} at a time"
            self._recorder.notice("gpu", f"{takes}. One more got: {why}", takes)
        elif now_s - card.vacated_s > _TEARDOWN_S:  # else the last context may linger
            uuid, is_in_use = self._gpus.uuid_of(card.gpu), self.is_in_use(card)
            card.refusal = GpuRefused(label, uuid, card.gpu.name, why, is_in_use)
            card.back_off()
            card.away_until_s = now_s + card.pause_s
            self._findings.post(finding(label, card.refusal))

    def _announce(self, card: Card, why: LeftOut, model: str | None) -> None:
        label = self.label(card)
        if why == card.left_out:
            return
        card.left_out = why
        if why is None:
            self._recorder.notice("gpu", f"{label} is used again.")
            return
        if why == "in_use":
            card.back_off()
            reason = "another program is using it."
        else:
            reason = f"it is {card.gpu.name}, whose times cannot be ranked with those of {model}. "
            reason += f"Tune for it with --device cuda:{card.ordinal}."
        self._recorder.notice("gpu", f"{label} is left out: {reason}", f"{label} left out")

    def _check_refusals(self, now_s: float) -> None:
        """A sweep that has been running waits a while for a GPU that was taken from it."""
        self._all_refused_s = None if self.usable else self._all_refused_s or now_s
        since_s = self._all_refused_s
        if since_s and (not self._plan.first or now_s - since_s > PATIENCE_S):
            refusals = (card.refusal for card in self.all if card.refusal)
            listed = " ".join(f"{each.label}: {each.why}." for each in refusals)
            raise GpumonError(f"No GPU accepts a worker. {listed}")


def surplus(active: dict[int, Worker], quotas: Quotas) -> set[Worker]:
    """Those with no context go first, and then the highest numbers."""
    ranked = sorted(active.values(), key=lambda worker: (worker.tenant is None, worker.number))
    return {
        worker
        for card, quota in quotas.items()
        for worker in [each for each in ranked if each.card is card][quota:]
    }
