"""The pure rules for sharing a GPU: among workers, and with other programs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import GIB, MIB

from gpumon.backend.sampling.allocators import ChosenGpu
from gpumon.backend.sampling.gpu_watch import Conditions
from gpumon.backend.sweep.card import Card, Tenant
from gpumon.protocol.events import Retimed, Trial
from gpumon.protocol.records import Candidate, Finalist, Gpu, Outcome
from gpumon.sensors.attribution import attribute
from gpumon.sensors.readings import GpuReading
from gpumon.state.winners import Group
from gpumon.worker.failures import outcome_of

TOTAL, FLUSH = 16 * GIB, 256 * MIB


@given(
    wanted=st.integers(1, 24),
    context_mib=st.integers(200, 900),
    others_mib=st.integers(0, 9000),
    outside_mib=st.integers(0, 60),
    dice=st.randoms(use_true_random=True),
)
def test_workers_that_all_take_their_limit_never_fill_the_gpu(
    wanted, context_mib, others_mib, outside_mib, dice
):
    card, outside, taking, done = Card(ChosenGpu("", "", {}, "nvidia", None, TOTAL), 0), {}, {}, 0

    def used():
        reserved = sum(each.reserved_bytes for each in card.tenants.values())
        return others_mib * MIB + reserved + sum(outside.values())

    for pid in range(3000):
        card.quota = min(wanted, card.places)
        chosen = dice.choice([None, *card.tenants])
        if chosen is None:
            if card.has_vacancy:
                card.tenants[pid], outside[pid] = Tenant(FLUSH), context_mib * MIB
                card.note_rest(pid, used(), 0)
        elif (tenant := card.tenants[chosen]).sharers:
            step = min(taking.pop(chosen), dice.choice([0, 10, 400]) * MIB)
            tenant.reserved_bytes, tenant.sharers = tenant.reserved_bytes + step, None
            outside[chosen] += outside_mib * MIB
            card.note_rest(chosen, used(), step)
            done += 1
        elif len(card.tenants) > card.quota or (
            card.is_swollen(chosen) and not card.has_room(chosen)
        ):
            del card.tenants[chosen], outside[chosen]
        else:
            tenant.sharers, limit = card.quota, card.limit_bytes(chosen, is_shared=True)
            taking[chosen] = max(0, limit - tenant.reserved_bytes)
        assert used() + sum(taking.values()) <= 0.95 * TOTAL + MIB
    assert done > 100


def leaking_card(is_listed):
    """Worker 1 has leaked 3 GiB outside its allocator, and worker 2 nothing."""
    card = Card(ChosenGpu("", "", {}, "nvidia", None, TOTAL), 0)
    card.tenants = {1: Tenant(FLUSH), 2: Tenant(FLUSH)}
    for leaked in range(4):
        for pid in (1, 2):
            card.note_rest(pid, (2 + leaked) * GIB, 0)
            card.note_outside(pid, 768 * MIB + leaked * GIB * (pid == 1) if is_listed else None)
    return card


def test_only_the_worker_that_grew_is_swollen_where_the_driver_says_which():
    assert [*map(leaking_card(is_listed=True).is_swollen, (1, 2))] == [True, False]
    assert [*map(leaking_card(is_listed=False).is_swollen, (1, 2))] == [True, True]


def test_growth_that_nobody_lists_is_the_workers_once_a_restart_has_freed_it():
    card = leaking_card(is_listed=False)
    assert card.step_bytes is None
    card.tenants[3] = Tenant(card.tenants.pop(1).reserved_bytes)
    card.note_rest(3, 2 * GIB, 0)
    card.note_rest(3, 3 * GIB, 0)
    assert card.step_bytes == GIB


def contended(listed, *, displays=(), used=0, ours=(), in_container=False, readings=3):
    reading = GpuReading(
        Gpu("G", 0, "", TOTAL), {"gpu_used_bytes": used}, listed, None, [*displays]
    )
    shares = attribute(listed, ours, set(ours), lambda pid: pid < 1000, in_container)
    conditions = Conditions()
    conditions.note(0, GpuReading(reading.gpu), attribute(None, (), set(), bool, False), 0)
    for _ in range(readings):
        conditions.note(1, reading, shares, len(ours))
    return conditions.contended.now


def test_who_counts_as_another_program():
    assert contended({7: GIB}, ours=[7], used=GIB) is False
    assert contended({7: GIB, 8: GIB}, ours=[7]) is True
    assert contended({7: GIB, 8: 3 * GIB}, ours=[7], displays=[8], used=4 * GIB) is False
    assert contended({5000: GIB}, ours=[7], in_container=True) is False
    assert contended({5000: GIB, 5001: GIB}, ours=[7], in_container=True) is True
    assert contended({7: GIB}, ours=[7], used=6 * GIB, in_container=True) is True
    assert contended({7: GIB}, ours=[7], used=6 * GIB, readings=2) is False
    assert contended(None, ours=[7], used=6 * GIB) is None


def test_the_best_of_the_disturbed_reach_the_finals_however_many_clean_ones_beat_them():
    group = Group("k", {})
    for number in range(200):
        is_slowed = number % 50 == 0
        outcome = Outcome("ok", (10 if is_slowed else 1) * 1.2 ** (number / 3))
        candidate = Candidate(number, "k", {}, {})
        group.add(Trial(0, candidate, outcome, "measured", "p1", 1, contended=is_slowed))
    assert [trial.candidate.id for trial in group.finalists()] == [1, 2, 3, 0, 50, 100]
    group.settle(Retimed(0, "k", {}, "p1", [Finalist(1, 2.0), Finalist(100, 1.0)]))
    assert group.winner().trial.candidate.id == 100


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (
            "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
            "out_of_memory",
        ),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "out_of_memory"),
        ("Triton Error [HIP]:  Code: 2, Messsage: out of memory", "out_of_memory"),
        ("CUDA error: out of memory", "out_of_memory"),
        ("CUDA_ERROR_OUT_OF_MEMORY", "out_of_memory"),
        ("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED", "failed"),
        ("bad tile\n# keeps the GPU from running out of memory", "failed"),
    ],
)
def test_each_library_s_words_for_a_full_gpu(text, status):
    assert outcome_of(RuntimeError(text))["status"] == status
