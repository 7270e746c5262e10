import json

import msgspec
import pytest
from click.testing import CliRunner

from gpumon import cli
from gpumon.backend.policy import FAR_OVER
from gpumon.errors import InputError
from gpumon.protocol.commands import SetLimits, decode_from_viewer
from gpumon.protocol.limits import LIMITS, Limits, Size, Switch
from gpumon.units import GIB

EVERY = Limits(
    workers=3,
    max_tasks=2000,
    max_rss_bytes=8 * GIB,
    timeout_s=90.0,
    max_gpu_memory=Size(share=0.8),
    max_total_bytes=64 * GIB,
    guard=False,
)


def help_of(*words):
    return " ".join(CliRunner().invoke(cli.gpumon, [*words, "--help"]).output.split())


def test_a_change_keeps_the_json_that_released_runs_store():
    stored = (
        b'{"type":"set_limits","workers":3,"max_tasks":2000,"max_rss_bytes":null,"timeout_s":90.0,'
        b'"max_gpu_memory":{"share":0.8},"max_total_bytes":68719476736,"guard":false}'
    )
    change = decode_from_viewer(stored)
    assert json.loads(msgspec.json.encode(change)) == json.loads(stored)
    lifted = msgspec.structs.replace(EVERY, max_rss_bytes=None)
    assert change.applied_to(Limits(max_rss_bytes=GIB)) == lifted
    assert msgspec.json.encode(SetLimits()) == b'{"type":"set_limits"}'
    assert SetLimits().applied_to(EVERY) == EVERY


@pytest.mark.parametrize("name", ["workers", "guard"])
def test_what_cannot_be_lifted_is_not_read_as_null(name):
    assert decode_from_viewer(json.dumps({"type": "set_limits", name: None}).encode()) is None


def test_limits_are_worded_as_phrases_as_options_and_for_the_report():
    assert ", ".join(EVERY.phrases()) == (
        "3 workers, max RSS 8 GiB, max tasks 2,000, timeout 1 min 30 s, max GPU memory 80%, "
        "max total 64 GiB, the guard off, stateless workers off"
    )
    assert ", ".join(Limits(workers=1).phrases()) == (
        "1 worker, no max RSS, no max tasks, no timeout, no max GPU memory, no max total, "
        "the guard on, stateless workers off"
    )
    assert Limits(max_tasks=2000, max_gpu_memory=Size(GIB)).as_options() == [
        "--max-tasks 2000",
        "--max-gpu-memory 1 GiB",
    ]
    assert EVERY.reported() == {
        "workers": 3,
        "max_tasks": 2000,
        "max_rss_bytes": 8 * GIB,
        "timeout_s": 90.0,
        "max_gpu_bytes": None,
        "max_gpu_share": 0.8,
        "max_total_bytes": 64 * GIB,
        "guard": False,
        "stateless_workers": False,
    }


@pytest.mark.parametrize("name", [name for name in LIMITS if not isinstance(LIMITS[name], Switch)])
def test_a_limit_reads_back_as_it_is_shown_and_refuses_nonsense(name):
    limit, value = LIMITS[name], getattr(EVERY, name)
    assert limit.parse(limit.format(value), lambda: None) == value
    assert limit.parse(" None ", lambda: None) is None
    for text in ("much", "0", "-1", "101%"):
        with pytest.raises(InputError, match=text):
            limit.parse(text, lambda: GIB)


def test_each_command_offers_its_kind_of_runs_limits_and_says_who_is_killed():
    assert f"reaches {FAR_OVER} times this size is killed" in help_of("tune")
    assert "never killed" in help_of("run") and "times this size" not in help_of("run")
    for words in (["run"], ["ctl", "RUN", "set"]):
        assert all(limit.option in help_of(*words) for limit in LIMITS.values())
    left_out = [limit.option for limit in LIMITS.values() if limit.option not in help_of("tune")]
    assert left_out == ["--stateless-workers"]
    offered = [limit.option for limit in LIMITS.values() if limit.option in help_of("attach")]
    assert offered == ["--max-total"]
