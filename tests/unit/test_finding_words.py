"""Facts in, words out: for every kind, in both tenses, whatever a file holds."""

import json
import math
from typing import get_args

import msgspec
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from support import GIB, MIB, gpumon

from gpumon import redact
from gpumon.findings.kinds import KINDS, finding, in_hindsight, in_words
from gpumon.findings.traces import judge_trace
from gpumon.findings.words import candidates, gpus, holdings, host, jobs, leaks, stalls
from gpumon.findings.words.facts import FindingFacts
from gpumon.protocol.events import Found, StateChanged, decode_event, encode, withdrawn
from gpumon.protocol.records import Forecast, Remedy
from gpumon.runlog.privacy import without_secrets
from gpumon.state.findings import of_part

WORKER = leaks.Leakers(1, "worker", "worker", 7, (2,))
GROWTH = {
    "bytes_per_s": MIB,
    "bytes_per_trial": 2 * MIB,
    "forecast": Forecast(GIB, MIB, MIB / 2, 2 * MIB, 4 * GIB),
}
RELEASED_CURES = [cure for cure in get_args(leaks.Cure) if not cure.endswith("_ahead")]
EXAMPLES = [
    *(leaks.HostLeak(WORKER, cure, None, GIB, 2, 8) for cure in RELEASED_CURES),
    leaks.HostLeak(leaks.Leakers(1, "main", "python", 8), "restart_job", "parent"),
    leaks.HostLeak(leaks.Leakers(3, "compiler", "ptxas", 9), "restart", "compiler"),
    leaks.HostLeak("total", "restart_all"),
    leaks.GpuLeak("job", "GPU 0", ("tensors", "outside"), None, GIB),
    leaks.GpuLeak(leaks.Leakers(2, "worker", "", 7, (1, 3)), "GPU 0", ("cache",), "guard"),
    leaks.GpuLeak(WORKER, "GPU 0", ("outside",), "max_tasks"),
    *(leaks.UnownedGpuLeak("GPU 0", listed) for listed in (True, False)),
    leaks.ColumnLeak("rss"),
    leaks.AllocatorGap("GPU 0", 2.0 * GIB),
    gpus.Fragmentation("GPU 0", 1.0 * GIB, 2.0 * GIB, 3),
    gpus.Throttled("GPU 0", 0x20, "G", 4),
    gpus.GpuRefused("GPU 0", "G", "Big", "busy.", True),
    gpus.DriverFault("NVML crashed"),
    *(host.OomKill(2, GIB, worker, True) for worker in (None, 0, 1)),
    *(host.NearLimit(GIB, 2 * GIB, "cgroup", action) for action in get_args(host.AtLimit)),
    *(host.Orphaned("sleep", 9, "sleep 9", 2, fate, 1, MIB) for fate in get_args(host.Fate)),
    host.UnreadMemory("python", 1, 2),
    candidates.Runaway("k n=1", "running", GIB, MIB, 7, 1, False, None, "worker 1", "ptxas"),
    candidates.Runaway("k n=1", "killed", None, None, 7, 1, True, "over the cap"),
    stalls.CandidateStall("k n=1", 8, "cc", 99.0, 40, 1.0, "Worker 1", 7, 120.0, False),
    stalls.CandidateStall("k n=1", 7, None, None, 40, None, "Worker 1", 7, None, True),
    *(stalls.JobStall(7, "ptxas", 70, is_busy) for is_busy in (True, False)),
    jobs.HostBound(23.5, 13.2, 6),
    jobs.NonFiniteLoss(4),
    jobs.NoProbe(),
    jobs.FailedHook("cuda", "9.9", "no such name"),
    jobs.ProbeWarning("A pool was forked after CUDA began."),
]
GENERIC = "This release of gpumon cannot describe it. A later one may."


def stored(found):
    return decode_event(encode(found))


def test_every_class_of_facts_has_a_row_and_an_example():
    in_table = {form for kind in KINDS.values() for form in get_args(kind.forms) or [kind.forms]}
    bases = {FindingFacts, leaks.GrowthFacts, holdings.HoldingFacts}
    forms = {form for base in bases for form in base.__subclasses__()} - bases
    assert in_table == forms >= {type(each) for each in EXAMPLES}


@pytest.mark.parametrize("facts", EXAMPLES, ids=lambda facts: type(facts).__name__)
def test_facts_read_in_the_past_as_their_released_sentences_did(facts):
    is_growth = type(facts).__module__ == leaks.__name__
    found = stored(finding("s", facts, remedy=Remedy(True), **(GROWTH if is_growth else {})))
    message, advice = in_words(found)
    assert not found.message and not found.advice and advice != GENERIC
    old = msgspec.structs.replace(found, message=message, advice=advice, facts={})
    assert in_hindsight(found, is_live=False) == in_hindsight(old, is_live=False)
    assert in_hindsight(withdrawn(found), True) == in_hindsight(withdrawn(old), True)


def test_a_name_that_looks_like_a_sentence_is_left_as_it_is():
    name = "cache leaks 2 GiB an hour"
    found = finding(name, leaks.ColumnLeak(name), bytes_per_s=MIB)
    assert in_hindsight(found, is_live=False).message == f"{name} leaked 3.52 GiB an hour."


def test_a_shard_s_title_is_a_fact_and_its_series_is_not_worded():
    found = finding("shard 1: GPU 0", gpus.Throttled("GPU 0", 0, "G", 0))
    told = stored(of_part(of_part(found, "Shard 1"), "night"))
    assert told.part == "night: Shard 1"
    assert in_hindsight(told, is_live=False).message.startswith("night: Shard 1: GPU 0 was slowed")


@pytest.mark.parametrize("name", ["main", "domain", "remaining", "parent", "backend", "networker"])
def test_a_column_s_name_does_not_choose_its_advice(name):
    times_s = range(0, 3600, 10)
    events = judge_trace(name, [(s, GIB + s * 100_000) for s in times_s], times_s[-1], None)
    advice = {in_words(each).advice for each in events if isinstance(each, Found)}
    assert advice == {"Only restarting the process that holds it frees it."}


def test_secrets_are_hidden_in_facts_and_in_evidence():
    secret, secrets = "hunter2hunter2", redact.Secrets()
    secrets.learn_variables({"API_KEY": secret})
    leaky = leaks.Leakers(1, "main", secret, 8)
    for found in (
        finding("Job", stalls.JobStall(7, f"curl {secret}", 70, True)),
        finding("NVIDIA", gpus.DriverFault(f"failed with password={secret[::-1]}")),
        finding("Main", leaks.HostLeak(leaky, "wrap"), bytes_per_s=MIB),
        Found(0, "later", "s", facts={"form": "x", "sites": [{"line": secret}]}),
    ):
        hidden = without_secrets(found, secrets.hide)
        assert b"hunter2" not in encode(hidden) and b"2retnuh" not in encode(hidden)
        assert found.kind == "later" or "***" in in_words(stored(hidden)).message
    clean = finding("Workers", leaks.HostLeak(WORKER, "restart"))
    assert without_secrets(clean, secrets.hide) is clean


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("handle_leak", {"form": "files", "open": [1, {"deep": None}]}),
        ("leak", {}),
        ("leak", {"form": "a later form", "name": "x"}),
        ("leak", {"form": "column"}),
        ("leak", {"form": "column", "name": 3}),
        ("leak", {"form": "host", "who": "total", "cure": "a later cure"}),
        ("non_finite_loss", {"form": "non_finite_loss", "step": 10**40}),
    ],
)
def test_what_this_release_cannot_read_is_carried_and_shown(kind, facts, tmp_path):
    found = Found(1, kind, "Worker 1", evidence={"open_files": 900}, facts=facts)
    assert stored(found) == found
    run = reference.store(tmp_path / "run", [found, StateChanged(2, "finished")]).path
    gpumon("export", str(run), "-o", str(tmp_path / "copy.gpumon"))
    result = gpumon("report", str(tmp_path / "copy.gpumon"), "--json")
    (row,) = json.loads(result.stdout)["findings"]
    assert (row["kind"], row["evidence"], result.stderr) == (kind, {"open_files": 900}, "")
    assert (row["message"], row["advice"]) == (f"Worker 1: {kind.replace('_', ' ')}.", GENERIC)


def test_a_fact_that_a_later_release_added_is_ignored():
    found = finding("Steps", jobs.NonFiniteLoss(4))
    later = msgspec.structs.replace(found, facts=found.facts | {"layer": ["x"]})
    assert in_words(stored(later)) == in_words(found)


EXTREMES = [None, True, "", "x", [], [0] * 9, {}, 0, -1, 2**63 - 1, -(2**63), 10**40, 1e-300]
EXTREMES += [9e29, -9e29, 1e308]
REALS = st.sampled_from([0, -1, 1e-300, 9e29, -9e29])


@given(
    st.sampled_from(EXAMPLES),
    st.data(),
    st.none() | REALS,
    st.none() | st.builds(Forecast, REALS, REALS, REALS, REALS, REALS),
)
def test_no_value_of_a_fact_can_crash_its_words(facts, data, rate, forecast):
    found = finding("", facts, bytes_per_s=rate, bytes_per_trial=rate, forecast=forecast)
    name = data.draw(st.sampled_from(["form", *facts.__struct_fields__]))
    for value in EXTREMES:
        odd = stored(msgspec.structs.replace(found, facts=found.facts | {name: value}))
        assert isinstance(in_words(odd).message + in_hindsight(odd, is_live=False).advice, str)


def test_facts_nested_without_end_do_not_crash_an_archive():
    nested = math.pi
    for _ in range(5000):
        nested = [nested]
    hidden = without_secrets(Found(0, "later", "s", facts={"x": nested}), str)
    assert stored(hidden).kind == "later"
