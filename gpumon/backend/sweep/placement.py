"""How many workers each device is to have, and which are therefore missing or surplus."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator

from gpumon.backend import policy
from gpumon.backend.sweep.card import Card
from gpumon.backend.sweep.cards import Cards
from gpumon.backend.sweep.plan import Plan
from gpumon.backend.sweep.worker import Worker

Quotas = dict[Card | None, int]
"""By GPU. None is the one device that is no GPU, or is not known yet."""


class WorkerPlacement:
    def __init__(self, cards: Cards, plan: Plan) -> None:
        self._cards, self._plan = cards, plan
        self._last_cards: dict[int, Card | None] = {}
        """By worker number, so that a successor takes its predecessor's GPU."""

    def default_count(self) -> int:
        cores = len(os.sched_getaffinity(0))
        return policy.default_workers(self._plan.device, len(self._cards.alike), cores)

    def quotas(self, wanted: int, allowed: int | None) -> Quotas:
        count = min(wanted, allowed or wanted)
        if not self._cards.alike:
            return {None: count}
        self._cards.divide(count, is_default=wanted == self.default_count())
        return {card: card.quota for card in self._cards}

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


def surplus(active: dict[int, Worker], quotas: Quotas) -> set[Worker]:
    """Those with no context go first, and then the highest numbers."""
    ranked = sorted(active.values(), key=lambda worker: (worker.tenant is None, worker.number))
    return {
        worker
        for card, quota in quotas.items()
        for worker in [each for each in ranked if each.card is card][quota:]
    }
