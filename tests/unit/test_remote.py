"""Hosts' names, what crosses a link, and a far end that misbehaves."""

import base64
import contextlib
import json
import math
import os
import random
import socket
import threading
import zlib

import pyarrow as pa
import pytest
import reference
import sshd
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from gpumon.errors import GpumonError, InputError
from gpumon.launch.remote_machine import list_remote
from gpumon.launch.serve import answers, digest
from gpumon.launch.serve.server import Server
from gpumon.protocol import metrics
from gpumon.protocol.events import SegmentBegan, encode
from gpumon.runlog.packing import pack, unpack
from gpumon.runlog.source import Batch
from gpumon.sources import remote
from gpumon.sources.folder import FolderSource
from gpumon.sources.remote import hosts, tables, wire
from gpumon.state.processes import TOTAL
from gpumon.state.run import RunState

SECONDS = 3000


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("box:run", ("box", "run")),
        ("me@box.example:/a/b:c", ("me@box.example", "/a/b:c")),
        ("me@[::1]:", ("me@[::1]", "")),
        ("./box:run", None),
        ("/a/12:30.csv", None),
        (":run", None),
        ("20260101-000000-abcd", None),
    ],
)
def test_a_colon_before_any_slash_names_a_host(name, parts):
    assert remote.split_name(name) == parts


def test_a_file_here_comes_before_a_host(tmp_path):
    assert remote.is_remote("12:30.csv")
    (tmp_path / "12:30.csv").touch()
    assert not remote.is_remote("12:30.csv")


@given(st.text("ab1-@[]:. \n;$`'\"%\\*é", max_size=8))
def test_a_host_is_never_an_option_or_shell_code(host):
    with contextlib.suppress(InputError):
        name = hosts.destination(host)
        assert name[0] != "-" and "@-" not in name and not set(name) & set(" \n;$`'\"\\*[]é")


def test_the_hosts_file_gives_the_first_match_and_keeps_what_the_user_wrote():
    path = hosts.hosts_file()
    path.parent.mkdir()
    path.write_bytes(
        b"\xef\xbb\xbf# mine\r\ngpu1:\t~/a/gpumon\r\n\r\ngpu* srun -p 'x y' gpumon\r\n"
    )
    assert hosts.command_for("me@gpu1") == "~/a/gpumon"
    assert hosts.command_for("gpu2") == "srun -p 'x y' gpumon"
    assert hosts.command_for("other") == "gpumon"
    hosts.remember("gpu1", "b")
    hosts.remember("gpu2", "c")
    hosts.remember("other", "gpumon")
    assert path.read_text() == "gpu2 c\ngpu1 b\n# mine\n\ngpu* srun -p 'x y' gpumon\n"


@pytest.fixture(scope="module")
def unsealed(tmp_path_factory):
    events = reference.events(SECONDS, 750, workers=2, gpus=1)
    folder = reference.store(tmp_path_factory.mktemp("runs") / "run", [])
    folder.journal.write_bytes(b"".join(map(encode, events)))
    return folder


def test_a_large_run_with_no_overview_is_thinned_and_zooms_to_its_samples(unsealed, monkeypatch):
    source = FolderSource(unsealed)
    whole = source.snapshot()
    whole.trials.causes()
    monkeypatch.setattr(digest, "STATE_BYTES", most := len(pack(whole)) * 3 // 4)
    _, packed = filter(None, digest.news_of(source, None))
    thin = unpack(packed, RunState)
    assert (
        len(packed) <= most and thin.curves.bucket_s and thin.curves.thinned_until_s == SECONDS - 3
    )
    assert (thin.done, thin.trials.winners()) == (750, whole.trials.winners())
    for name, series in whole.curves.of(metrics.RSS).items():
        assert (
            thin.curves.of(metrics.RSS)[name].peak == series.peak
            and thin.curves.of(metrics.RSS)[name].values != series.values
        )
        assert thin.curves.of(metrics.RSS)[name].values[-4:-1] == series.values[-4:-1]
        assert list(thin.curves.of(metrics.RSS)[name].times_s) == sorted(
            thin.curves.of(metrics.RSS)[name].times_s
        )
    thin.apply(SegmentBegan(SECONDS + 1, 0))
    assert thin.curves.thinned_until_s == SECONDS - 3

    closeup = digest.Detail(source).closeup(100, 200, list(whole.trials.kernels)[::-1])
    assert closeup.bucket_s == 0
    for name, series in whole.curves.of(metrics.RSS).items():
        assert closeup.series["rss_bytes"][name].values == series.values[99:201]
    assert closeup.dots.numbers == whole.curves.dots.numbers[25:50]
    assert [3 - each for each in closeup.dots.kernels] == list(whole.curves.dots.kernels[25:50])


def test_a_zoom_joins_what_is_sealed_to_what_is_not(tmp_path):
    events = reference.events(300, 300, workers=2, gpus=1)
    source = FolderSource(reference.store(tmp_path / "run", events, 200_000))
    assert source.closeup(0, 300, []).end_s < 290
    closeup = digest.Detail(source).closeup(0, 300, [])
    series = closeup.series["rss_bytes"][TOTAL]
    read = [t for t, value in zip(series.times_s, series.values, strict=True) if value > 0]
    assert list(map(math.floor, read)) == list(range(300))
    assert list(closeup.dots.numbers) == list(range(1, 301))


def test_of_a_flood_of_whole_states_only_the_first_and_last_are_sent(unsealed, monkeypatch):
    def batches(cursor):
        for done in range(100):
            state = RunState(reference.REQUEST)
            state.trials.compiled_count = done
            yield Batch([], True, 0, state)

    source = FolderSource(unsealed)
    source.batches = batches
    monkeypatch.setattr(digest, "_STATES_BYTES_PER_S", 1)
    sent = [each for each in digest.news_of(source, None) if isinstance(each, bytes)]
    assert [unpack(each, RunState).trials.compiled_count for each in sent] == [0, 99]


def test_a_read_goes_on_only_from_the_same_events_and_the_same_run(unsealed):
    run, served = wire.Named(1, str(unsealed.path), id="run"), answers.Answers()
    for question in (
        wire.Events(run, False, False, wire.Had(2, 1234)),
        wire.Tables(run, 1, None, wire.Had(2, 1234)),
    ):
        with pytest.raises(GpumonError, match="changed while the link was down"):
            next(served.to(question))
    with pytest.raises(InputError, match="now holds another run"):
        next(served.to(wire.Batches(wire.Named(2, run.name, id="other"), 7)))


def test_only_a_whole_table_of_trials_is_taken(unsealed):
    table = next(FolderSource(unsealed).trial_tables()).slice(0, 2)
    packed, status = tables.pack_table(table), table.schema.get_field_index("status")
    assert tables.unpack_table(packed) == table
    older = tables.unpack_table(
        tables.pack_table(table.drop(["contended"]).append_column("new", [[1, 2]]))
    )
    assert older == table.append_column("new", [[1, 2]])
    bad = [table.set_column(status, "status", [["ok", each]]) for each in ("\x1b[2J", None)]
    bad += [table.drop(["status"]), table.slice(0, 0), pa.concat_tables([table] * 10_001)]
    for each in (b"", packed[:-9], *(tables.pack_table(one.combine_chunks()) for one in bad)):
        with pytest.raises(ValueError):
            tables.unpack_table(each)


def test_the_server_ignores_junk_and_stays_a_window_ahead_of_its_reader(unsealed, monkeypatch):
    monkeypatch.setattr(answers, "_STRETCH_BYTES", 0)
    ours, theirs = socket.socketpair()
    served = Server(theirs.fileno(), theirs.makefile("wb"))
    thread = threading.Thread(target=served.run)
    thread.start()
    frames = (json.loads(line) for line in ours.makefile("rb") if line.strip())

    def ask(call, question):
        ours.sendall(encode(wire.Ask(call, Raw(encode(question).strip()))))

    def until(call, kind):
        return next(
            f for f in frames if seen.append(f) or (f.get("call"), f["type"]) == (call, kind)
        )

    seen, draw = [], random.Random(0)
    ours.sendall(b"\n".join(draw.randbytes(40) for _ in range(200)) + b"\n" + b"[" * 99999 + b"\n")
    ask(1, wire.Events(wire.Named(1, str(unsealed.path), id="run"), True, True, wire.Had()))
    for _ in range(wire.WINDOW):
        until(1, "item")
    ask(2, wire.More(1))
    assert "cannot do that" in until(2, "end")["error"]
    ask(3, wire.ListRuns())
    assert until(3, "item")["value"] == []
    ours.sendall(encode(wire.More(1)))
    until(1, "item")
    ours.sendall(encode(wire.Cancel(1)))
    until(1, "end")
    assert [each.get("call") for each in seen].count(1) == wire.WINDOW + 2
    assert [each["serial"] for each in seen[1:]] == list(range(1, len(seen)))
    ours.shutdown(socket.SHUT_WR)
    thread.join()


@pytest.fixture
def says(tmp_path, monkeypatch):
    """Has a stand-in for ssh answer the first question with these frames."""
    greeting = json.dumps({"type": "serving", "versions": wire.VERSIONS, "release": "1"})
    text = f"echo '{greeting.replace(' ', '')}'; read line; cat {tmp_path}/frames; exec cat >&2"
    monkeypatch.setenv("PATH", str(sshd.script(tmp_path / "ssh", text).parent), prepend=os.pathsep)

    def say(*frames):
        lines = (json.dumps({"serial": n, "call": 1} | each) for n, each in enumerate(frames, 1))
        (tmp_path / "frames").write_text("a shell's chatter\n" + "\n".join(lines) + "\n")

    return say


def part(data, last=True):
    return {"type": "part", "data": base64.b64encode(data).decode(), "last": last, "deflated": True}


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([{"type": "item", "value": [{"id": 1}]}], "cannot be read"),
        ([{"type": "end"}], "cannot be read"),
        ([{"type": "end", "error": "\x1b[2Jno\x07"}], "^box: no$"),
        ([{"type": "beat", "serial": 2}], "wrote into the link"),
        ([part(b"not zlib")], "damaged, or too large"),
        ([part(zlib.compress(b" " * 2000 + b"[]"))], "damaged, or too large"),
        ([part(b"x" * 600, last=False)] * 2, "more than a gpumon would"),
    ],
)
def test_a_bad_answer_is_an_error(says, monkeypatch, frames, message):
    monkeypatch.setattr(wire, "MAX_ITEM_BYTES", 1000)
    says(*frames)
    with pytest.raises(GpumonError, match=message):
        list_remote("box")


def test_what_a_host_calls_a_run_stays_text(says):
    origin = {"id": "../../x", "place": "/a\x1b]0;b\x07\nc", "name": "\x9bn", "is_listed": True}
    request = {"spec": None, "python": "", "cwd": ""}
    opened = {"origin": origin | {"created_unix_s": 1e300}, "request": request}
    says({"type": "item", "value": opened | {"is_resumable": False}})
    with contextlib.closing(remote.open_remote("box:run")) as source:
        origin = source.origin
    assert (origin.id, origin.name, origin.created_unix_s) == (None, "n", None)
    assert origin.handle == "'box:/a c'"


def test_a_missing_ssh_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GpumonError, match="needs ssh, which is not on the PATH"):
        list_remote("box")
