"""Runs on another host, through the real ssh and a real sshd."""

import contextlib
import csv
import json
import os
import pty
import select
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pytest
import reference
import sshd
from click.testing import CliRunner
from support import GPUMON, Run, gpumon, grid_spec, is_running, reached, wait_for

from gpumon import cli
from gpumon.errors import GpumonError, InputError
from gpumon.launch.remote_machine import RemoteMachine, list_remote
from gpumon.protocol.commands import Pause, RestartWorkers
from gpumon.protocol.events import Trial
from gpumon.protocol.limits import Limits
from gpumon.protocol.records import Request
from gpumon.sources.folder import FolderSource
from gpumon.sources.opening import open_source
from gpumon.sources.remote import hosts, link
from gpumon.sources.remote.host import Host
from gpumon.sources.remote.ssh import LoginRefused
from gpumon.state.run import RunState

AWKWARD = "-a run; touch pwned $(touch pwned) 'é"


@pytest.fixture
def box(tmp_path, monkeypatch):
    return sshd.reach(tmp_path, monkeypatch)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    events = reference.events(400, 2000, 20, workers=4, gpus=1)
    return reference.store(tmp_path_factory.mktemp("stored") / AWKWARD, events, 1 << 19)


class Viewer:
    """Follows a source on a thread, as the window does."""

    def __init__(self, source, cursor=None):
        self.source, self.state = source, RunState(source.request)
        self.events, self.link, self.states, self.ended = [], None, 0, False
        threading.Thread(target=self._follow, args=[cursor], daemon=True).start()

    def _follow(self, cursor):
        with contextlib.suppress(GpumonError):
            for batch in self.source.batches(cursor):
                batch.apply_to(self.state)
                self.events += batch.events
                self.link, self.states = batch.link, self.states + bool(batch.state)
            self.ended = True


def command(*words):
    result = CliRunner().invoke(cli.gpumon, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def start_there(box, count, setup):
    grid_spec(box.far, count, setup)
    with contextlib.closing(RemoteMachine("box")) as machine:
        source = machine.start(Request("spec.py", "", "", "cpu", limits=Limits(workers=1)), [])
    return source, Run(source.origin.place.removeprefix("box:"))


def test_a_cut_or_silent_link_loses_and_doubles_nothing(box, monkeypatch):
    source, run = start_there(box, 30, "i % 10 == 5 and wait_at(f'gate{i}')")
    viewer = Viewer(source, cursor=0)
    backend = run.backend
    wait_for(lambda: viewer.state.done == 5)

    box.wire.is_down = True
    box.wire.cut()
    wait_for(lambda: "Reconnecting" in (viewer.link or ""))
    (box.far / "gate5").touch()
    reached(box.far, "gate15")
    with pytest.raises(GpumonError, match=r"Nothing was sent. Cannot reach box"):
        source.send(Pause())
    assert viewer.state.done == 5
    box.wire.is_down = False
    wait_for(lambda: viewer.state.done == 15 and viewer.link is None)

    box.wire.freeze()
    (box.far / "gate15").touch()
    with monkeypatch.context() as hasty, pytest.raises(GpumonError, match=r"silent.*not repeated"):
        hasty.setattr(link, "_DEAD_TICKS", 3)
        source.send(RestartWorkers())
    wait_for(lambda: viewer.state.done == 25 and viewer.link is None)
    assert is_running(backend)
    (box.far / "gate25").touch()
    wait_for(lambda: viewer.ended)
    source.close()

    assert viewer.events == list(FolderSource(run.folder).events())
    assert viewer.state.state == "finished" and not run.notices("restart", "pause")
    run.assert_each_once(30)


def test_it_reads_as_the_folder_does_from_many_threads_with_one_login(box, stored):
    (box.far / AWKWARD).symlink_to(stored.path)
    banners = "echo Welcome; printf '{\"type\": no newline'; (sleep 0.1; echo late) & "
    sshd.write_hosts(box.far, before=banners)
    local, source = FolderSource(stored), open_source(f"inner:{AWKWARD}")
    assert source.origin.place == f"inner:{stored.path}" and source.own_folder is None
    stalled = source.events()
    next(stalled)

    def readings(source):
        return [
            lambda: list(source.events()),
            lambda: list(source.events(samples=False, trials=False)),
            lambda: pa.concat_tables(source.trial_tables()),
            lambda: [source.trial(number) for number in (1, 2000, 2001)],
            lambda: (
                (state := source.snapshot()).trials.winners(),
                state.state,
                state.trials.statuses,
            ),
            lambda: source.closeup(100, 110, [*reference.KERNELS]).dots.numbers,
        ]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda read: read(), readings(source))) == [
            read() for read in readings(local)
        ]
    assert box.wire.connections == 1
    assert "pwned" not in (box.folder / "commands").read_text()
    assert not (box.far / "pwned").exists()

    for read, expected in zip(readings(source)[:3:2], readings(local)[:3:2], strict=True):
        box.wire.received_bytes = 0
        read()
        box.wire.cut_at_bytes = box.wire.received_bytes * 5 // 3
        assert read() == expected()
    assert box.wire.connections == 3

    ours = [each for each in psutil.Process().children() if each.name() == "ssh"]
    source.close()
    assert ours and not any(map(is_running, ours))


def test_the_commands_take_a_run_on_a_host(box, tmp_path):
    source, run = start_there(box, 6, "i == 3 and wait_at('gate')")  # it keeps the link open
    name = f"box:{run.folder.meta.id}"
    reached(box.far, "gate")
    (listed,) = json.loads(command("list", "box:", "--json"))
    assert (listed["path"], listed["state"]) == (f"box:{run.path}", "running")
    assert listed["health"] == "healthy" and command("logs", name[:-2]) == ""
    assert "Paused" in command("ctl", name, "pause")
    command("ctl", name, "set", "--max-rss", "1G")
    assert run.state.limits.max_rss_bytes == 1 << 30
    command("ctl", name, "stop")
    assert not run.folder.has_backend()
    with pytest.raises(InputError, match=r"box: Run \S+ is not live"):
        command("ctl", name, "pause")

    spec = Path(run.folder.meta.request.spec)
    spec.write_text(f"{(text := spec.read_text())}\nEDITED = True\n")
    with pytest.raises(InputError, match="Cannot resume"):
        command("resume", name, "--detach")
    spec.write_text(text)
    wait_for(lambda: not run.folder.has_backend())

    (box.far / "gate").touch()
    handlers = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        assert "6 ok" in command("resume", name)
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    run.assert_each_once(6)
    assert json.loads(command("report", name, "--json"))["trials"] == {"total": 6, "ok": 6}
    assert command("reproduce", name, 2) == command("reproduce", run.path, 2)
    command("export", name, "-o", "trials.csv")
    with (tmp_path / "trials.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 6
    command("export", name, "-o", "run.gpumon")
    assert list(open_source("run.gpumon").events()) == list(FolderSource(run.folder).events())
    assert command("compare", name, "run.gpumon", "--fail-slower", 1)

    (box.far / "memory.csv").write_text("seconds,rss (MiB)\n0,1\n1,2\nx,y\n2,3\n")
    with contextlib.closing(open_source("box:~/memory.csv")) as log:
        assert log.snapshot().time_s == 2
        assert log.damage.warnings == open_source(str(box.far / "memory.csv")).damage.warnings != []
    with pytest.raises(InputError, match=r"box: There is no run .* gpumon list box:$"):
        open_source("box:absent")
    with pytest.raises(InputError, match="ProxyJump"):
        open_source("box:inner:run")
    source.close()
    assert box.wire.connections == 1


def test_shards_on_a_host_read_as_one_run_across_a_cut(box):
    spec = grid_spec(box.far, 8, "i > 3 and wait_at('gate')")
    for shard in ("0/2", "1/2"):
        options = ("--shard", shard, "--workers", 1, "--out", box.far / "run", "--detach")
        gpumon("tune", spec, *options)
    with contextlib.closing(open_source("box:run")) as source:
        viewer = Viewer(source)
        wait_for(lambda: len(viewer.state.parts) == 2 and viewer.state.done)
        box.wire.cut()
        (box.far / "gate").touch()
        wait_for(lambda: viewer.ended)
        trials = pa.concat_tables(source.trial_tables())
    assert (viewer.state.state, viewer.state.done, box.wire.connections) == ("finished", 8, 2)
    assert sorted(json.loads(each)["i"] for each in trials["config"].to_pylist()) == [*range(8)]
    assert set(trials["shard"].to_pylist()) == {0, 1}


@pytest.mark.parametrize(
    ("host", "there", "message"),
    [
        ("unknown", "", "host key of unknown is not known"),
        ("changed", "", "host key of changed has changed"),
        ("denied", "", r"login to denied failed: .*Permission denied \(publickey\)"),
        ("box", "gpumon", "not found on box.\nInstall it there, or say what runs it in .*hosts"),
        ("box", "/absent/gpumon", r"not found on box \(.*/absent/gpumon"),
        ("box", "echo \"gpumon: No such command 'serve'.\" >&2; exit 2;", "too old"),
        ("box", "printf 'no \\033[31mnodes\\n' >&2; exit 1;", "without answering: no nodes.$"),
        (
            "box",
            """echo '{"type":"serving","versions":[9,1,1],"release":"9.0"}'; cat; :""",
            "gpumon 9.0 on box is too new .* Upgrade gpumon on this machine",
        ),
        (
            "box",
            """echo '{"type":"serving","versions":[0,1,1],"release":"0.0"}'; cat; :""",
            "gpumon 0.0 on box is too old .* Upgrade gpumon on box",
        ),
    ],
)
def test_each_failure_is_named(box, host, there, message):
    hosts.remember(host, there or "gpumon")
    with pytest.raises(GpumonError, match=message):
        list_remote(host)


def test_gpumon_is_found_where_pipx_puts_it(box):
    hosts.hosts_file().unlink()
    text = f'GPUMON_HOME={box.far} exec {" ".join(GPUMON)} "$@"'
    installed = sshd.script(box.folder / ".local" / "bin" / "gpumon", text)
    try:
        assert list_remote("box:") == []
    finally:
        installed.unlink()


def test_the_window_prompts_at_a_login_and_never_at_a_reconnect(box, monkeypatch, tmp_path):
    asked = tmp_path / "asked"
    askpass = sshd.script(tmp_path / "askpass", f'echo "$1" >> {asked}; echo {sshd.PASSPHRASE}')
    monkeypatch.setenv("SSH_ASKPASS", str(askpass))
    monkeypatch.setattr(Host, "prompts", "window")
    run = reference.store(box.far / "run", reference.events(5, 9, workers=1, gpus=1, ends=False))
    lock = run.lock()
    source = open_source("locked:run")
    viewer = Viewer(source)
    wait_for(lambda: viewer.state.done == 9)
    box.wire.cut()
    wait_for(lambda: source.needs_login and "login to locked failed" in (viewer.link or ""))
    assert asked.read_text().count("passphrase") == 1 and box.wire.connections == 2
    source.log_in()
    wait_for(lambda: viewer.link is None)
    os.close(lock)
    wait_for(lambda: viewer.ended)
    source.close()
    assert viewer.states == 1 and not any(isinstance(each, Trial) for each in viewer.events)


@pytest.mark.parametrize("host", ["behind-password", "piped-behind-password"])
def test_a_reconnect_sends_no_password_to_a_jump_host(box, host):
    log = box.folder / "sshd.log"
    before = log.read_text().count("user nobody")
    with pytest.raises(LoginRefused, match=f"login to {host} needs a password"):
        list_remote(host)
    wait_for(lambda: log.read_text().count("user nobody") > before)  # the connection has closed
    assert "for nobody from" not in log.read_text()  # as in "Failed password for nobody from"


def test_a_reconnect_passes_over_a_jump_host_s_locked_key(box):
    assert list_remote("behind-locked") == []


def test_a_refusal_is_known_for_one_though_ssh_is_set_to_be_quiet(box):
    with pytest.raises(LoginRefused, match="Permission denied"):
        list_remote("quiet")


def test_a_terminal_is_asked_about_a_new_host_key(box):
    ours, theirs = pty.openpty()
    words = ["setsid", "--ctty", "--wait", *GPUMON, "list", "unknown:", "--json"]
    with subprocess.Popen(words, stdin=theirs, stdout=subprocess.PIPE, stderr=theirs) as viewer:
        shown = b""
        while b"(yes/no" not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        os.write(ours, b"yes\n")
        assert json.loads(viewer.communicate()[0]) == []
    os.close(ours)
    os.close(theirs)
    assert "unknown ssh-ed25519" in (box.folder / "known_hosts").read_text()
