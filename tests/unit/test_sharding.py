"""Splitting a sweep, sbatch's options, requeueing, and liveness across hosts."""

import errno
import fcntl
import os
import shutil
import threading
import time
from collections import Counter

import msgspec
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumon.backend.sweep.messages import Measure
from gpumon.backend.sweep.schedule import Schedule
from gpumon.errors import InputError
from gpumon.launch.parts import as_rank, parse_shard
from gpumon.launch.slurm import split_options
from gpumon.launch.slurm_task import reason_to_requeue, warning_signals
from gpumon.protocol.commands import Pause, Reply
from gpumon.protocol.events import Began, Trial
from gpumon.protocol.records import Candidate, Outcome
from gpumon.runlog import heartbeat, mailbox
from gpumon.search.grid import GridSearch, Shard
from gpumon.search.strategy import List, Listed


def handed_out(ids, trials, shard, earlier=()):
    schedule, found = Schedule(GridSearch(trials, shard)), []
    for each in earlier:
        schedule.recall(
            Trial(0, Candidate(each, "k", {}, {}), Outcome("failed"), "measured", "p1", 1)
        )
    schedule.recall(Began(0, 0, 1, "host"))
    while job := schedule.take(worker_is_fresh=True):
        schedule.finish(job)
        if isinstance(job.task, List):
            first = job.task.position
            batch = [Candidate(each, "k", {}, {}) for each in ids[first : first + 7]]
            schedule.add(Listed(batch, first + 7 if first + 7 < len(ids) else None))
        elif isinstance(job.task, Measure):
            found.append(job.task.candidate.id)
    assert schedule.total == len(found) + len(earlier)
    return found


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 300)).map(sorted), st.none() | st.integers(1, 40), st.integers(1, 9))
def test_shards_together_try_what_one_run_would_and_evenly(ids, trials, count):
    shards = [Shard(index, count) for index in range(count)]
    shares = [handed_out(ids, trials, shard) for shard in shards]
    assert sorted(each for share in shares for each in share) == ids[:trials]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert [shard.share_of(len(ids[:trials])) for shard in shards] == list(map(len, shares))
    assert handed_out(ids, trials, shards[0], shares[0][1::2]) == shares[0][::2]


@pytest.mark.parametrize("count", [2, 4, 8])
def test_no_shard_gets_only_one_value_of_the_last_parameter(count):
    values = Counter(n % count for n in range(200 * count) if Shard(0, count).has(n))
    assert min(values[value] for value in range(count)) > 100 / count


def test_the_split_is_the_same_in_every_release():
    assert [n for n in range(24) if Shard(1, 4).has(n)] == [2, 6, 10, 14, 16, 21]


@pytest.mark.parametrize("text", ["2/2", "1", "-1/2", "0/0", "a/b", "0/99999", "１/２", ""])  # noqa: RUF001
def test_what_is_no_shard_is_refused(text):
    with pytest.raises(InputError):
        parse_shard(text)


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        (
            {"RANK": "5", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"},
            (5, 8),
        ),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (None, None)),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "9"}, (None, None)),
        ({"RANK": "0", "WORLD_SIZE": "2", "SLURM_PTY_PORT": "9"}, (0, 2)),
        ({"RANK": "0", "WORLD_SIZE": "1"}, (None, None)),
        ({"RANK": "first", "WORLD_SIZE": "2"}, (None, None)),
    ],
)
def test_ranks_are_known_by_their_launchers_variables(variables, rank):
    request = as_rank(reference.REQUEST, variables)
    assert (request.part, request.parts) == rank


def test_sbatch_gets_options_and_nothing_else():
    given = ["-p gpu --comment 'a; b'", "--time=1:00", "--wait-all-nodes=1"]
    assert split_options(given) == ["-p", "gpu", "--comment", "a; b", *given[1:]]
    for text in ("--array=0-3", "-a3", "--wrap true", "x.sh", "--gpus=1 x.sh", "-p a b", "'", "--"):
        with pytest.raises(InputError, match="--sbatch"):
            split_options([text])


@pytest.mark.parametrize(
    ("facts", "has_progressed", "reason"),
    [
        ("JobState=COMPLETING Reason=TimeLimit Restarts=1", True, "it ran out of time"),
        ("JobState=COMPLETING Reason=TimeLimit Restarts=1", False, None),
        ("JobState=RUNNING Restarts=1 PreemptTime=2026-01-01T10:00:00", False, "it was pre-empted"),
        ("JobState=COMPLETING Restarts=2 PreemptTime=2026-01-01T10:00:00", True, None),
        ("JobState=COMPLETING Reason=None Restarts=1 PreemptTime=None", True, None),
    ],
)
def test_a_shard_requeues_itself_unless_cancelled_requeued_or_stuck(facts, has_progressed, reason):
    assert reason_to_requeue(f"JobId=7\n   {facts}\n", 1, has_progressed) == reason


def test_an_early_signal_requeues_a_running_shard_that_has_got_somewhere():
    assert reason_to_requeue("JobState=RUNNING", 0, True, was_warned=True)
    assert not reason_to_requeue("JobState=RUNNING", 0, False, was_warned=True)
    assert not reason_to_requeue("JobState=COMPLETING", 0, True, was_warned=True)
    assert not reason_to_requeue("JobState=RUNNING", 0, True)


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ("--signal=B:TERM@60", {"SIGTERM"}),
        ("--signal B:SIGINT", {"SIGINT"}),
        ("--sig=RB:1@9", {"SIGHUP"}),
        ("--signal=TERM@60 --signal=B:KILL", set()),
    ],
)
def test_any_signal_may_be_the_early_one(options, more):
    assert {each.name for each in warning_signals(options)} == {"SIGUSR1", "SIGUSR2", *more}


@pytest.fixture
def folder(tmp_path):
    return reference.store(tmp_path / "run", [])


def beat_elsewhere(folder, age_s, written_s=None):
    """``age_s`` is by the writer's clock, and ``written_s`` by the file system's."""
    path = folder.path / "heartbeat"
    (folder.path / "lock").touch()
    beat = heartbeat.Heartbeat("t", "node7 boot", str(folder.path), 0, True, time.time() - age_s)
    path.write_bytes(msgspec.json.encode(beat))
    os.utime(path, (time.time() - (age_s if written_s is None else written_s),) * 2)


@pytest.mark.parametrize(
    ("age_s", "written_s", "is_live"),
    [(1, 1, True), (7200, 1, True), (-7200, -7200, True), (1, 7200, True), (7200, 7200, False)],
)
def test_no_one_clock_can_declare_another_hosts_run_dead(folder, age_s, written_s, is_live):
    beat_elsewhere(folder, age_s, written_s)
    assert folder.has_backend() == is_live


def test_a_late_beat_is_watched_for_and_silence_ends_the_run(folder, monkeypatch):
    beat_elsewhere(folder, 300)
    monkeypatch.setattr(heartbeat.time, "sleep", lambda _: beat_elsewhere(folder, 298))
    assert folder.has_backend()
    monkeypatch.undo()
    with pytest.raises(InputError, match="still going on node7"):
        folder.lock()
    monkeypatch.setattr(heartbeat, "SILENCE_S", 0)
    assert not folder.has_backend()
    os.close(folder.lock())


def test_a_copy_of_another_hosts_run_is_not_live(folder, tmp_path):
    beat_elsewhere(folder, 0)
    copy = type(folder).open(shutil.copytree(folder.path, tmp_path / "copy"))
    assert folder.has_backend() and not copy.has_backend()


def test_a_file_system_without_locks_still_admits_one_backend(folder, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    os.close(folder.lock())
    assert folder.has_backend()
    with pytest.raises(InputError, match="only one backend"):
        folder.lock()
    heartbeat.release(folder.path, heartbeat.read(folder.path))
    assert not folder.has_backend()


def test_a_command_is_obeyed_once_or_withdrawn(tmp_path):
    obeyed, replies = [], []

    def obey(command):
        obeyed.append(command)
        return Reply(True, "Paused.")

    mailbox.open_box(tmp_path)
    assert mailbox.ask(tmp_path, Pause(), 0.01) is None
    (tmp_path / "commands" / "0.command").write_bytes(b"\xff")
    os.mkfifo(tmp_path / "commands" / "1.command")
    asker = threading.Thread(target=lambda: replies.append(mailbox.ask(tmp_path, Pause(), 60)))
    asker.start()
    while asker.is_alive():
        mailbox.answer(tmp_path, obey)
        asker.join(0.01)
    assert (obeyed, replies) == ([Pause()], [Reply(True, "Paused.")])
