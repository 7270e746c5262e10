"""Holds a sweep's workers to their GPUs' rules, and finds room for a candidate that ran short."""

from msgspec.structs import replace

from gpumon.backend.policy import GROW, Cause, Ending
from gpumon.backend.recorder import Recorder
from gpumon.backend.sampling.allocators import reserved_bytes
from gpumon.backend.sampling.gpu_watch import GpuWatch
from gpumon.backend.sweep.card import Card, Tenant
from gpumon.backend.sweep.cards import PATIENCE_S, Cards
from gpumon.backend.sweep.guard import WORTH_A_RESTART
from gpumon.backend.sweep.messages import Compare, Measure, Resting
from gpumon.backend.sweep.schedule import Assignment
from gpumon.backend.sweep.worker import Worker
from gpumon.units import format_size

_RETRY_S = 10.0


class GpuGuard:
    def __init__(self, recorder: Recorder, gpus: GpuWatch, cards: Cards) -> None:
        self._recorder, self._gpus, self._cards = recorder, gpus, cards
        self.is_on = True
        """Off, nobody is limited or replaced early, but a candidate still gets its try alone."""
        self._squeezed_s: float | None = None

    def admit_next(self, workers: list[Worker]) -> list[Worker]:
        """Those that may now make a context: one at a time on a GPU, so that each is measured."""
        if any(worker.card is None for worker in workers):  # a scout may hold any GPU
            return []
        opening = {each.card for each in workers if each.tenant and not each.ready}
        on_trial, chosen = self._cards.due_for_a_try(), []
        for worker in workers:
            card = worker.card
            is_wanted = card and (card.quota if worker.number else card in on_trial)
            is_waiting = worker.is_loaded and not worker.tenant and not worker.ending
            if card and is_wanted and is_waiting and card.has_vacancy and card not in opening:
                card.tenants[worker.pid] = Tenant()
                opening.add(card)
                chosen.append(worker)
        return chosen

    def note_rest(self, worker: Worker, rest: Resting, workers: list[Worker]) -> None:
        card, tenants = worker.card, [each for each in workers if each.card is worker.card]
        assert card
        if not any(map(self._cards.is_in_use, self._cards.usable)):
            self._squeezed_s = None
        for each in tenants:
            if each.tenant:
                each.tenant.reserved_bytes = reserved_bytes(each) or 0
        # A dying worker's figures are no longer true, and an integrated GPU's are the host's.
        is_settled = not any(each.killed_at_s or each.exit_code is not None for each in tenants)
        if is_settled and not card.gpu.is_integrated:
            places = card.places
            card.note_rest(worker.pid, rest.used_bytes, rest.taken_bytes)
            self._announce_fewer(card, places)

    def note_driver(self, worker: Worker) -> None:
        """Call once the driver has been read while the worker rests."""
        card, tenant, driver_bytes = worker.card, worker.tenant, worker.driver_bytes
        assert card and tenant
        before_bytes = tenant.outside_bytes
        card.note_outside(worker.pid, driver_bytes and driver_bytes - tenant.reserved_bytes)
        worker.outside_left_bytes = card.step_bytes
        if tenant.outside_bytes is not None and before_bytes is not None:
            worker.outside_left_bytes = tenant.outside_bytes - before_bytes

    def near_full(self) -> list[Card]:
        """Those with a task in hand that are worth reading more often than each sample."""
        return [
            card
            for card in self._cards.alike
            if self._holds(card)
            and any(tenant.sharers for tenant in card.tenants.values())
            and (self._gpus.used_bytes(card.gpu) or 0) > GROW * card.total_bytes
        ]

    def may_take(self, worker: Worker, job: Assignment) -> bool:
        card, cards = worker.card, self._cards
        if card is None:
            return True
        is_waiting = job.not_before_s > self._recorder.now() and cards.is_in_use(card)
        if is_waiting or len(card.tenants) > card.quota:
            return False
        if job.card and job.card.quota:
            return job.card is card
        is_final = isinstance(job.task, Compare)
        return not (is_final and cards.is_in_use(card) and self.has_quiet_gpu())

    def has_quiet_gpu(self) -> bool:
        return any(card.quota and not self._cards.is_in_use(card) for card in self._cards.all)

    def fit(self, worker: Worker, job: Assignment) -> None:
        """Give a task its share of the GPU."""
        card, tenant, task = worker.card, worker.tenant, job.task
        if not (card and tenant and isinstance(task, Measure | Compare)):
            return
        tenant.sharers = card.quota
        limit_bytes = card.limit_bytes(worker.pid, self._cards.is_in_use(card))
        job.task = task = replace(task, gpu_limit_bytes=limit_bytes if self._holds(card) else None)
        if isinstance(task, Compare):
            job.card = card  # all of its turns are to be on one GPU
            if not card.has_room(worker.pid, len(task.candidates) + 1):
                job.task = replace(task, apart=True)

    def reason_to_retire(self, worker: Worker) -> Ending | None:
        """For a worker at rest."""
        card = worker.card
        if card and worker.tenant and self._holds(card) and card.is_swollen(worker.pid):
            return None if card.has_room(worker.pid) else self._nearly_full(card, "cap")
        return None

    def reason_to_kill(self, worker: Worker) -> Ending | None:
        """The last resort, for what is allocated behind PyTorch's back, where that harms anyone."""
        card, tenant = worker.card, worker.tenant
        if not (card and tenant and tenant.sharers and worker.job and self._holds(card)):
            return None
        used_bytes = self._gpus.used_bytes(card.gpu, max(worker.began_s, card.vacated_s))
        if used_bytes is None or used_bytes < card.full_bytes:
            return None
        if max(card.tenants, key=lambda pid: self._gpus.held_by([pid]) or 0) != worker.pid:
            return None
        if worker.tasks and card.is_swollen(worker.pid):
            return self._nearly_full(card, "guard")
        if tenant.sharers > 1:
            self._make_room(card, 2 * card.share_bytes())
            return self._nearly_full(card, "guard")
        if not self._cards.is_in_use(card):
            return None
        may_wait = self._wait_for_others(card, worker.job)
        return self._nearly_full(card, "guard" if may_wait else "memory")

    def find_room(self, worker: Worker, job: Assignment, need_bytes: int, is_fatal: bool) -> bool:
        """Arrange a better try for a task that ran short of GPU memory, if one can be had.

        In turn: a worker that has not grown, fewer workers, a fresh one alone, a GPU with more
        room, and a wait for other programs.
        """
        card, tenant = worker.card, worker.tenant
        if not (card and tenant) or need_bytes > max(each.most_bytes for each in self._cards.alike):
            return False
        job.card, is_alone = card, tenant.sharers == 1
        if card.is_swollen(worker.pid) and worker.tasks:
            worker.retire = Ending("planned", "ran out of GPU memory")
            return True
        if not is_alone:
            self._make_room(card, max(need_bytes, 2 * card.share_bytes()))
            return True
        if not is_fatal:
            return False
        others_bytes = min(card.others_bytes, tenant.least_others_bytes)
        if worker.tasks and need_bytes <= card.most_bytes - others_bytes:
            worker.retire = Ending("planned", "ran out of GPU memory")
            return True
        job.tried.add(card)
        room = {each: each.total_bytes - each.others_bytes for each in self._cards.usable}
        least_bytes = room.get(card, 0) + WORTH_A_RESTART * card.total_bytes
        roomier = (each for each in room if each.quota and room[each] > least_bytes)
        job.card = next((each for each in roomier if each not in job.tried), None)
        return job.card is not None or self._wait_for_others(card, job)

    def others_note(self, worker: Worker, job: Assignment) -> str:
        """What to add to an error, for a candidate that waited for room in vain."""
        if worker.card and job.not_before_s:
            return f"Another program kept part of {self._cards.label(worker.card)}. "
        return ""

    def _wait_for_others(self, card: Card, job: Assignment) -> bool:
        now_s = self._recorder.now()
        if not self._cards.is_in_use(card):
            return False
        if self._squeezed_s is None:
            self._squeezed_s = now_s
            label = self._cards.label(card)
            message = f"Other programs leave too little of {label} for a candidate. "
            message += "Waiting up to 5 min for more."
            self._recorder.notice("waiting", message, "waiting for GPU memory")
        job.not_before_s = now_s + _RETRY_S
        return now_s - self._squeezed_s < PATIENCE_S

    def _holds(self, card: Card) -> bool:
        return self.is_on and not card.gpu.is_integrated

    def _make_room(self, card: Card, need_bytes: int) -> None:
        places = card.places
        card.note_need(need_bytes)
        self._announce_fewer(card, places)

    def _announce_fewer(self, card: Card, places_before: float) -> None:
        if card.places < min(places_before, card.quota):
            fewer = f"{self._cards.label(card)} has room for {card.places} worker"
            fewer += "s" * (card.places > 1)
            takers = "candidates" + " and other programs" * self._cards.is_in_use(card)
            message = f"{fewer}, given what {takers} take of its {format_size(card.total_bytes)}."
            self._recorder.notice("shrink", message, fewer)

    def _nearly_full(self, card: Card, cause: Cause) -> Ending:
        size = format_size(card.total_bytes)
        return Ending(cause, f"{self._cards.label(card)} neared its {size}")
