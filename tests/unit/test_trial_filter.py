"""The filter of the Trials table, on a store of a few trials."""

import pytest
from small_runs import trial

from gpumon.errors import InputError
from gpumon.gui.model.trial_matching import matching
from gpumon.gui.model.trial_store import TrialStore
from gpumon.protocol.records import Footprint, Outcome
from gpumon.runlog.past.trial_table import to_table
from gpumon.views.trial_filter import parse

HEAVY = Outcome("ok", 2.104, 0.1, 9, footprint=Footprint(peak_bytes=3 << 30))
TRIALS = [
    trial(1, Outcome("ok", 0.1), "matmul", {"M": 512, "K": 8}, {"GROUP_M": 1, "k": 2}),
    trial(2, HEAVY, "matmul", {"M": 5120}, {"GROUP_M": 16, "tile": [1, 2], "fast": True}),
    trial(3, Outcome("out_of_memory", error="x>0"), "matmul2", {}, {"BIG_GROUP_M": 1, "p": None}),
    trial(90, Outcome("ok", 1500.0), "conv", {"M": 64.0}, {"kernel": 3, "layout": "n,hwc"}),
]


def found(text):
    store = TrialStore()
    for number, each in enumerate(TRIALS, 1):  # as a live run's come, with the filter on
        store.extend(to_table([each], number, [each.time_s]))
        store.words["config"].values_of("GROUP_M", False)
    return "".join(str(row + 1) for row in matching(store, parse(text), None))


CASES = {
    "1": ["GROUP_M=1", "group_m == 1.0", "GROUP_M=1, M=512", "time<=0.1", "time=100us", "k=2 K=8"],
    "2": ["GROUP_M!=1", "M>512", "M>=5,120", "tile=[1, 2]", "fast=True", "time=2.1 ms", "peak>2G"],
    "3": ["status!=ok", "status=out of memory", '"x>0"', '"out of memory"', "p=None", "trial=3"],
    "4": ["time > 1 s", "time_ms>100", "at>=1:30", "at>1min", "kernel=3", "kernel=conv", "M=64"],
    "12": ["kernel=matmul", "matmul ok", "M>100 time<3ms", "GROUP_M<17"],
    "": ["K=2", "layout=n", "layout>1", "gpu peak>1M", "GROUP_M=1 M>512"],
    "1234": ["", '""'],
}


def test_a_term_matches_exactly_or_compares():
    wanted = {text: rows for rows, texts in CASES.items() for text in texts}
    assert {text: found(text) for text in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("GROUP=1", "no trial has a parameter or shape called GROUP"),
        ("a(.*=1", "no trial has a parameter"),
        ("GROUP_M= M=512", "GROUP_M= lacks a value"),
        ("<5", "lacks a name"),
        ("M=>5", "=> is not one of"),
        ("M>big", "M is compared with a number"),
        ("time<2GiB", "time is compared with a time, such as 2ms"),
        ("peak>1e999", "peak is compared with a size"),
        ("status<ok", "takes only = and !="),
    ],
)
def test_a_bad_term_says_what_is_wrong(text, said):
    with pytest.raises(InputError, match=said):
        found(text)
