"""What a wrapped job's exit code says."""

import signal

from gpumon.backend import policy
from gpumon.protocol.commands import JobExited

_MEANT = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)
_OUTLIVED_S = 300.0


def behind_shell(code: int) -> int:
    """A shell reports a death by signal N as 128 + N."""
    return 128 - code if 128 < code < 128 + signal.NSIG else code


def was_meant(exited: JobExited, since_s: float, is_ours: bool, now_s: float) -> bool:
    """Whether somebody wanted the job to end, so that it must not be started again.

    ``since_s`` is when a restart was last asked for. ``is_ours`` if gpumon ended it.
    """
    if (exited.interrupted_at_s or 0) > max(since_s, now_s - _OUTLIVED_S):
        return True
    return not is_ours and -behind_shell(exited.exit_code) in _MEANT


def in_words(code: int) -> str:
    return f"was killed by {policy.signal_name(code)}" if code < 0 else f"exited with code {code}"
