"""`gpumon watch` in a real pty, against a real backend."""

import re
import signal
from pathlib import Path

from support import GPUMON, gpumon, grid_spec, reached, wait_for
from terminal import Terminal

HOSTILE = r"""
print("\x1b]0;title\x07\x1b[41m[bold]printed[/bold] \u6f22\u5b57", flush=True)
if i == 1:
    raise RuntimeError("\x1b[2J\x1b[41m[red]raised[/] [@click=app.quit]\x9b2J")
if i == 3:
    wait_at("gate")
"""
COLOUR = re.compile(rb"\x1b\[(\d+;)*(3[0-8]|4[0-8]|9[0-7])[;m]")


def watch(run, **options):
    return Terminal([*GPUMON, "watch", run.path], **options)


def assert_restored(terminal):
    assert terminal.modes == terminal.modes_before
    after = terminal.received.rpartition(b"\x1b[?1049l")
    assert after[1] and b"\x1b[?25h" in after[2] and b"Traceback" not in terminal.received


def test_keys_steer_a_sweep_whose_text_stays_text(start, tmp_path):
    run = start(grid_spec(tmp_path, 5, HOSTILE), "--workers", 1, "--device", "cpu")
    first = reached(tmp_path, "gate")
    with watch(run, COLUMNS="80", LINES="24") as terminal:
        for words in ("running", "Host memory", "Worker 1", "Winners", "Failures", "q leave"):
            terminal.until(words)
        assert "PySide6" not in Path(f"/proc/{terminal.process.pid}/maps").read_text()
        terminal.type("6")
        terminal.until("[red]raised[/] [@click=app.quit]")
        terminal.type("8")
        terminal.until("[bold]printed[/bold]")
        terminal.type("1c8\r")
        terminal.until("'8' is under 1 MiB")
        terminal.type("G\r")
        terminal.until("Set max RSS 8 GiB.")
        terminal.type("p")
        terminal.until("p continue")
        terminal.type("i")
        terminal.until("The run is paused, so it allocates nothing.")
        terminal.type("p")
        terminal.until("p pause")
        terminal.type("r\x1b[B\r")
        terminal.until("Restarting every worker now.")
        wait_for(lambda: reached(tmp_path, "gate") != first, pause=terminal.read)
        terminal.resize(20, 5)
        terminal.until("r restart")
        terminal.resize(150, 45)
        terminal.until(lambda: "q leave" in terminal.text.split("\n")[44])
        terminal.type(b"\xe9\x1b[200~rp\r\x1b[201~")  # a key in Latin-1, and a paste
        terminal.type("7")
        terminal.until("Limits changed")
        terminal.type("q")
        assert terminal.wait() == 0
        assert_restored(terminal)
        assert COLOUR.search(terminal.received) and b"The run goes on." in terminal.received
        assert not re.search(rb"\x1b\]0|\x1b\[41m|\xc2\x9b", terminal.received)
    state = run.state
    assert (state.state, state.limits.max_rss_bytes) == ("running", 8 << 30)
    assert len(run.notices("pause")) == 1


def test_no_way_of_leaving_ends_the_run_or_spoils_the_terminal(start, tmp_path):
    run = start(grid_spec(tmp_path, 2, "wait_at('gate')"), "--workers", 1, "--device", "cpu")
    with watch(run, NO_COLOR="1", LC_ALL="C") as terminal:
        terminal.until("Host memory")
        terminal.type("c")
        terminal.until("Max RSS")
        terminal.type("\x03")
        assert terminal.wait() == 0
        assert_restored(terminal)
        assert terminal.received.isascii() and not COLOUR.search(terminal.received)
    with watch(run) as terminal:
        terminal.until("q leave")
        terminal.process.terminate()
        assert terminal.wait() == 128 + signal.SIGTERM
        assert_restored(terminal)
    for is_controlling in (True, False):  # only a controlling terminal sends SIGHUP
        with watch(run, is_controlling=is_controlling) as terminal:
            terminal.until("q leave")
            terminal.hang_up()
            assert terminal.wait() != 0
    frame = gpumon("watch", run.path).stdout
    assert "running" in frame and "\x1b" not in frame
    with watch(run) as terminal:
        terminal.until("q leave")
        (tmp_path / "gate").touch()
        terminal.until("How it ended")
        terminal.type("r")
        terminal.until("This run is not live")
    run.assert_each_once(2)
