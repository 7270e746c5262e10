"""How long a lack of processes is waited for, by a clock that the test turns."""

import errno
import os
from types import SimpleNamespace

import pytest

from gpumon.backend import shortage
from gpumon.backend.sweep.excuses import Excuses
from gpumon.backend.sweep.places import Places
from gpumon.errors import GpumonError


class Machine:
    def __init__(self, monkeypatch):
        self.now_s, self.is_full, self.said, self.started = 0.0, True, [], 0
        monkeypatch.setattr(shortage, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        monkeypatch.setattr(shortage, "_has_room", lambda count: not self.is_full)
        self.recorder = SimpleNamespace(now=lambda: self.now_s, notice=self.notice)
        self.shortage = shortage.Shortage(self.recorder, may_probe=True)
        self.children = SimpleNamespace(restore_scratch=lambda: None, scratch_lost_s=-1)
        self.excuses = Excuses(self, Places())

    def notice(self, kind, message, reason):
        self.said.append(self.now_s)

    def start(self):
        if self.is_full:
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        self.started += 1

    def wait(self, seconds):
        self.now_s += seconds
        self.shortage.poll()

    def excuses_error(self, job, error):
        stderr = SimpleNamespace(last_lines=lambda: None)
        worker = SimpleNamespace(began_s=self.now_s, started_s=0, stderr=stderr)
        return self.excuses.grant(worker, job, error)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_what_was_refused_is_started_once_when_there_is_room(machine):
    machine.shortage.start_when_possible(machine.start)
    machine.wait(100)
    machine.is_full = False
    for _ in range(3):
        machine.wait(100)
    assert machine.started == 1 and machine.shortage.since_s is None


def test_a_lasting_shortage_is_said_again_and_then_ends_the_sweep(machine):
    with pytest.raises(GpumonError, match="For 10 min, there has been no room"):
        for _ in range(1000):
            machine.shortage.attempt(machine.start)
            machine.excuses.check_patience()
            machine.wait(1)
    assert machine.now_s == 601 and len(machine.said) == 5


def test_a_machine_that_is_always_tight_excuses_other_errors_only_for_a_minute(machine):
    while machine.excuses_error("first", "ZeroDivisionError"):
        machine.wait(1)
    assert machine.now_s == 61
    assert not machine.excuses_error("second", "ZeroDivisionError")
    assert machine.excuses_error("third", "RuntimeError: can't start new thread")


def test_a_candidate_that_uses_the_room_up_by_itself_is_blamed(machine):
    verdicts = []
    for _ in range(6):
        machine.is_full = True
        verdicts.append(machine.excuses_error("greedy", "RuntimeError: can't start new thread"))
        machine.is_full = False
        machine.wait(1)
    assert verdicts == [True] * 5 + [False]
