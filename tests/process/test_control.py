"""Restarting, capping, resizing, pausing and stopping a live run."""

import contextlib
import socket
from collections import Counter
from pathlib import Path

import psutil
from support import MIB, grid_spec, is_running, reached, wait_for

from gpumon.protocol.commands import Follow, Reply
from gpumon.protocol.events import TrialStarted, WorkerChanged
from gpumon.sources.connection import Connection, connect

HELD_AT_2 = "note('began', i); leak(20)\nif i == 2: wait_at('gate')"


def began(tmp_path):
    return [int(line) for line in (tmp_path / "began").read_text().split()]


def test_a_restart_waits_for_the_candidate_and_says_what_it_freed(tmp_path, start):
    run = start(grid_spec(tmp_path, 5, HELD_AT_2), "--workers", 1)
    old = psutil.Process(reached(tmp_path, "gate"))
    run.ctl("restart-workers")
    assert run.state.processes.workers[1].phase == "retiring"
    assert is_running(old)
    (tmp_path / "gate").touch()
    state = run.finish()
    run.assert_each_once(5)
    assert began(tmp_path)[:5] == [0, 1, 2, 3, 4]
    assert [trial.pid == old.pid for trial in state.trials.latest] == [True] * 3 + [False] * 2
    (notice,) = run.notices("restart")
    assert (notice.worker, notice.reason, notice.code) == (1, "on request", "on_request")
    assert notice.freed_bytes > 60 * MIB


def test_a_restart_now_tries_the_candidate_again_and_records_it_once(tmp_path, start):
    run = start(grid_spec(tmp_path, 5, HELD_AT_2), "--workers", 1)
    old = psutil.Process(reached(tmp_path, "gate"))
    run.ctl("restart-workers", "--now")
    wait_for(lambda: began(tmp_path) == [0, 1, 2, 2])
    assert not is_running(old)
    (tmp_path / "gate").touch()
    run.finish()
    run.assert_each_once(5)
    assert len(run.notices("retry")) == 1


def test_restarting_one_worker_leaves_the_other(tmp_path, start):
    run = start(grid_spec(tmp_path, 2, "wait_at('gate')"), "--workers", 2)
    before = run.until(
        lambda state: sum(bool(w.doing) for w in state.processes.workers.values()) == 2
    ).processes.workers
    assert "no worker 7" in run.ctl("restart-workers", "--worker", 7, expect=2).stderr
    run.ctl("restart-workers", "--worker", 2, "--now")
    after = run.until(
        lambda s: 2 in s.processes.workers and s.processes.workers[2].pid != before[2].pid
    ).processes.workers
    assert after[1].pid == before[1].pid


def test_the_worker_count_changes_live(tmp_path, start):
    run = start(grid_spec(tmp_path, 10**6), "--workers", 1)
    run.ctl("set", "--workers", 3)
    run.until(lambda state: {trial.worker for trial in state.trials.latest} == {1, 2, 3})
    run.ctl("set", "--workers", 2)
    run.until(lambda state: list(state.processes.workers) == [1, 2])
    run.ctl("stop")
    assert [notice.worker for notice in run.notices("retire")] == [3]
    assert [notice.reason for notice in run.notices("limits")] == ["3 workers", "2 workers"]
    assert {outcome.status for outcome in run.outcomes("i").values()} == {"ok"}


def test_max_tasks_retires_each_worker_after_that_many(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 10), "--workers", 1, "--max-tasks", 3)
    run.assert_each_once(10)
    assert list(Counter(trial.pid for trial in run.state.trials.latest).values()) == [3, 3, 3, 1]


def test_a_loaded_spare_takes_the_seat_of_a_retired_worker(tmp_path, start):
    run = start(
        grid_spec(tmp_path, 4, "if i == 1: wait_at('gate')"), "--workers", 1, "--max-tasks", 2
    )

    def ready_spares(state):
        return [
            p.pid for p in state.processes.alive.values() if (p.role, p.phase) == ("spare", "ready")
        ]

    (spare,) = ready_spares(run.until(ready_spares))
    (tmp_path / "gate").touch()
    assert run.finish().trials.latest[2].pid == spare


def test_no_spare_is_kept_without_a_reason(tmp_path, tune):
    run = tune(grid_spec(tmp_path, 4), "--workers", 1)
    assert {event.number for event in run.events(WorkerChanged)} == {1}


def test_a_cap_set_live_holds(tmp_path, start):
    run = start(grid_spec(tmp_path, 24, "leak(10)\nif i == 1: wait_at('gate')"), "--workers", 1)
    reached(tmp_path, "gate")
    assert "fresh worker already takes" in run.ctl("set", "--max-rss", "2M", expect=2).stderr
    run.ctl("set", "--max-rss", "100 MiB")
    (tmp_path / "gate").touch()
    state = run.finish()
    run.assert_each_once(24)
    assert 100 * MIB < max(trial.rss_bytes for trial in state.trials.latest) < 112 * MIB
    restarts = run.notices("restart")
    assert len(restarts) >= 2
    assert {notice.reason for notice in restarts} == {"over the 100 MiB cap"}
    assert all(notice.freed_bytes > 100 * MIB for notice in restarts)


def test_a_limit_can_be_lifted(tmp_path, start):
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"), "--max-rss", "1G", "--max-tasks", 5)
    run.ctl("set", "--max-rss", "none")
    limits = run.report()["run"]["limits"]
    assert (limits["max_rss_bytes"], limits["max_tasks"]) == (None, 5)


def test_far_over_the_cap_a_candidate_gets_one_try_in_a_fresh_worker(tmp_path, tune):
    setup = """
    if i == 0: leak(60)
    if i == 1:
        swollen = bool(KEPT)
        leak(75)
        if swollen: wait_at("never")
    if i == 2:
        note("began", i); leak(200); wait_at("never")
    if i == 3:
        subprocess.run([sys.executable, "-c", "x = b'x' * (200 << 20)\\nwhile True: pass"])
    """
    run = tune(grid_spec(tmp_path, 5, setup), "--workers", 1, "--max-rss", "100M")
    statuses = {i: outcome.status for i, outcome in run.outcomes("i").items()}
    assert statuses == {0: "ok", 1: "ok", 2: "out_of_memory", 3: "out_of_memory", 4: "ok"}
    assert began(tmp_path) == [2, 2]
    assert len(run.notices("retry")) == 3


def test_pause_starts_nothing_until_continue(tmp_path, start):
    run = start(grid_spec(tmp_path, 5, HELD_AT_2), "--workers", 1)
    reached(tmp_path, "gate")
    run.ctl("pause")
    (tmp_path / "gate").touch()
    landed_s = run.until(lambda state: len(state.trials.latest) == 3).time_s
    run.until(lambda state: state.time_s > landed_s + 0.3)
    assert run.report()["run"]["state"] == "paused"
    assert len(run.events(TrialStarted)) == 3
    run.ctl("continue")
    run.finish()
    run.assert_each_once(5)


def test_stop_ends_the_run_and_keeps_its_results(tmp_path, start):
    run = start(grid_spec(tmp_path, 5, HELD_AT_2), "--workers", 1)
    worker = psutil.Process(reached(tmp_path, "gate"))
    run.ctl("stop")
    assert not is_running(worker)
    assert run.state.state == "stopped"
    run.assert_each_once(2)
    assert "its state is stopped" in run.ctl("pause", expect=2).stderr


def test_a_viewer_that_reads_nothing_does_not_stall_the_run(tmp_path, start):
    run = start(grid_spec(tmp_path, 150, "wait_at('gate'); print('x' * 4000); 1 / 0"))
    with contextlib.closing(connect(run.folder, 30)) as stuck:
        stuck.send(Follow(0))
        (tmp_path / "gate").touch()
        assert run.finish().done == 150


def test_nonsense_on_the_socket_is_refused_and_harms_nothing(tmp_path, start):
    run = start(grid_spec(tmp_path, 1, "wait_at('gate')"))
    path = run.folder.status().socket
    assert Path(path).parent.stat().st_mode & 0o777 == 0o700
    lines = [b"\xff\xfe", b"[" * 50_000, b"x" * 200_000, b'{"type":"set_limits","workers":-1}']
    with socket.socket(socket.AF_UNIX) as stream:
        stream.connect(path)
        stream.sendall(b"\n".join(lines) + b"\n")
        connection = Connection(stream)
        _, *replies = [connection.next_message(30) for _ in range(len(lines) + 1)]
    assert all(isinstance(reply, Reply) and not reply.ok for reply in replies)
    (tmp_path / "gate").touch()
    assert run.finish().state == "finished"
