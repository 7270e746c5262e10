"""Runs of a few made-up trials, stored by the real writer, and commands run in this process."""

import reference
from click.testing import CliRunner

from gpumon.cli import gpumon as commands
from gpumon.errors import GpumonError
from gpumon.protocol import events as p
from gpumon.protocol.records import Candidate, Outcome


def trial(time_s, outcome, kernel="k", shape=None, config=None, timing="measured"):
    candidate = Candidate(int(time_s), kernel, shape or {}, config or {"i": int(time_s)})
    return p.Trial(time_s, candidate, outcome, timing, "p1", 11, 1)


def timed(time_s, kernel, time_ms, spread_ms=0.0, **more):
    return trial(time_s, Outcome("ok", time_ms, spread_ms, 100), kernel, **more)


def stored(path, *events, **options):
    ending = p.StateChanged(max([0, *(each.time_s for each in events)]) + 1, "finished")
    return reference.store(path, [p.Began(0, 1.7e9, 9, "node"), *events, ending], **options)


def command(*arguments, expect=0):
    """What it printed, and then its error."""
    result = CliRunner().invoke(commands, list(map(str, arguments)))
    error = result.exception if isinstance(result.exception, GpumonError) else None
    if result.exception and not error and not isinstance(result.exception, SystemExit):
        raise result.exception
    assert (error.exit_code if error else result.exit_code) == expect, (result.output, error)
    return result.stdout if "--json" in arguments else result.output + str(error or "")
