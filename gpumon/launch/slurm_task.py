"""What each task of a job array runs: its shard, from wherever the last try left it."""

import os
import re
import signal
from types import FrameType

from msgspec.structs import replace

from gpumon.launch import parts, starting
from gpumon.launch.starting import Launched
from gpumon.launch.supervisor import say
from gpumon.protocol.commands import Pause, SetLimits, Stop
from gpumon.protocol.events import Began, Retimed, StateChanged, Trial
from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.parts import part_path
from gpumon.runlog.slurm_queue import Submission, call, read_submission

_PATIENCE_S = 10.0
_ASKED_SIGNAL = re.compile(r"--sig[a-z]*[= ]R?BR?:(?:SIG)?(\w+)", re.IGNORECASE)


def warning_signals(options: str) -> set[signal.Signals]:
    """Those that say that time is nearly up: the usual two, and any of ``--signal=B:…``."""
    asked = {f"SIG{each.upper()}" for each in _ASKED_SIGNAL.findall(options)}
    found = {each for each in signal.Signals if {each.name, f"SIG{each.value}"} & asked}
    return (found | {signal.SIGUSR1, signal.SIGUSR2}) - {signal.SIGKILL, signal.SIGSTOP}


def reason_to_requeue(
    job: str, restarts: int, has_progressed: bool, was_warned: bool = False
) -> str | None:
    """``job`` is what ``scontrol show job`` says, once its shard has been interrupted.

    None if it was cancelled, or Slurm has requeued it already, or more time would not help.
    """
    facts = dict(re.findall(r"(?<!\S)(JobState|Reason|Restarts|PreemptTime)=(\S+)", job))
    if facts.get("Restarts", str(restarts)) != str(restarts):
        return None
    state = facts.get("JobState")
    if state == "TIMEOUT" or facts.get("Reason") == "TimeLimit":
        return "it ran out of time" if has_progressed else None
    if state == "PREEMPTED" or facts.get("PreemptTime", "None") != "None":
        return "it was pre-empted"
    is_due = was_warned and state == "RUNNING" and has_progressed
    return "its time is nearly up" if is_due else None


class ShardTask:
    def __init__(self, parent: RunFolder, index: int) -> None:
        self._parent, self._index = parent, index
        self._launched: Launched | None = None
        self._has_progressed = self._was_warned = False
        submission = read_submission(parent.path)
        options = [f"--signal={os.environ.get('SBATCH_SIGNAL')}"]
        options += submission.options if submission else []
        self._warnings = warning_signals(" ".join(options))
        self._may_requeue = "--no-requeue" not in " ".join(options)

    def run(self) -> int:
        for number in (caught := {signal.SIGTERM, *self._warnings}):
            signal.signal(number, self._on_signal)
        try:
            ending = self._tune()
        except _Terminated as terminated:
            ending = StateChanged(0, "interrupted", str(terminated))
        for number in caught:
            signal.signal(number, signal.SIG_IGN)
        say(f"Shard {self._index}: {ending.state}. {ending.reason or ''}".strip())
        if ending.state == "interrupted" and not ending.bad_input:
            self._requeue()
        return 0 if ending.state in ("finished", "stopped") and not ending.bad_input else 1

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        self._was_warned |= number in self._warnings
        reason = f"The shard's job received {signal.Signals(number).name}."
        if self._launched is None:
            raise _Terminated(reason)
        will_go_on = number in self._warnings and self._has_progressed and self._may_requeue
        self._launched.pipe.send(Stop(reason, will_go_on=will_go_on))

    def _tune(self) -> StateChanged:
        run, submission = self._parent.path, read_submission(self._parent.path)
        if submission is None or submission.is_stopped or self._is_replaced(submission):
            return StateChanged(0, "stopped")
        place = part_path(run, "shard", self._index)
        if not (place / "meta.json").exists():
            request = replace(self._parent.meta.request, part=self._index)
            self._launched = starting.start_run(request, place)
        elif (folder := RunFolder.open(place)).status().state == "finished":
            return StateChanged(0, "finished")
        else:
            self._launched = parts.take_over(folder, submission.allow_changes)
        say(f"Shard {self._index} is on {os.uname()[1]}, in {place}")
        orders, pipe = (
            read_submission(run) or submission,
            self._launched.pipe,
        )  # now that it is live
        if orders.limits != SetLimits():
            pipe.send(orders.limits)
        if orders.is_paused:
            pipe.send(Pause())
        if orders.is_stopped:
            pipe.send(Stop())
        return self._follow(self._launched)

    def _is_replaced(self, submission: Submission) -> bool:
        """Whether its shard was stopped and submitted again while this task was on its way."""
        earlier = [array.id for array in submission.arrays if self._index in array.shards][:-1]
        return int(os.environ["SLURM_ARRAY_JOB_ID"]) in earlier

    def _follow(self, launched: Launched) -> StateChanged:
        ending, is_ours = StateChanged(0, "interrupted", "Its backend died."), False
        for batch in launched.feed.batches():
            for event in batch.events:
                is_ours |= isinstance(event, Began) and event.pid == launched.pid
                self._has_progressed |= is_ours and isinstance(event, Trial | Retimed)
                if is_ours and isinstance(event, StateChanged) and event.state not in LIVE_STATES:
                    ending = event
        return ending

    def _requeue(self) -> None:
        """Slurm requeues after a node's failure, but not after a time limit."""
        job_id = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
        job = call(["scontrol", "show", "job", job_id], _PATIENCE_S)
        if reason := reason_to_requeue(job, restarts, self._has_progressed, self._was_warned):
            say(f"Requeueing it, since {reason}.")
            call(["scontrol", "requeue", job_id], _PATIENCE_S)
        elif reason_to_requeue(job, restarts, True, self._was_warned):
            say("No candidate ended within the time limit, so it is not requeued.")


class _Terminated(BaseException):
    """A signal came before there was a backend to stop."""
