"""What a job's exit status and last output say about how it ended."""

import re
import signal

from gpumon.backend import policy
from gpumon.protocol.endings import RunEnding

_MAX_CHARACTERS = 300
_CHOSEN = (signal.SIGINT, signal.SIGPIPE)
_RANK = re.compile(r"^\[(?:rank|default)\d+\]: ?", re.MULTILINE)
_IN_GROUP = re.compile(r"^ +\| ", re.MULTILINE)
_EXCEPTION = re.compile(r'^  File ".*\n(?: .*\n)*([A-Za-z_][\w.<>]*(?::.*)?)$', re.MULTILINE)
_CHILD_FAILED = "ChildFailedError"


def behind_shell(code: int) -> int:
    """A shell reports a death by signal N as 128 + N."""
    return 128 - code if 128 < code < 128 + signal.NSIG else code


def in_words(code: int) -> str:
    return f"was killed by {policy.signal_name(code)}" if code < 0 else f"exited with code {code}"


def last_exception(output: str) -> str | None:
    """torchrun's own comes after its rank's, and says nothing."""
    found = _EXCEPTION.findall(_IN_GROUP.sub("", _RANK.sub("", output)))
    telling = [line for line in found if _CHILD_FAILED not in line] or found
    return telling[-1].strip()[:_MAX_CHARACTERS] if telling else None


def ending_of(code: int, errors: str, has_oom_killer_struck: bool) -> RunEnding:
    """Of a job that gpumon did not end."""
    if code == 0:
        return RunEnding("finished")
    number, exit_code = -behind_shell(code), code if code > 0 else None
    name = policy.signal_name(-number)
    if number in _CHOSEN:
        return RunEnding("stopped", None, exit_code, name)
    cause = "signal" if code < 0 else "exit_code"
    if has_oom_killer_struck and number == signal.SIGKILL:
        cause = "oom_kill"
    # A signal from outside has nothing to do with what the job last said.
    said = "" if number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP) else errors
    exception = last_exception(said)
    lines = [line for line in said.splitlines() if line.strip() and not line.startswith("gpumon: ")]
    last_line = lines[-1].strip()[:_MAX_CHARACTERS] if lines and not exception else None
    return RunEnding(cause, None, exit_code, name, exception, last_line)
