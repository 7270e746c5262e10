"""Offering to time a sweep's finalists before it stops."""

import os
import select
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from gpumon.state.run import RunState

_PATIENCE_S = 10


def is_attended() -> bool:
    """Whether this command may read from a terminal, and is heard there."""
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except (OSError, AttributeError):  # no terminal, or Windows
        return False


def wants_finals(state: "RunState", is_urgent: Callable[[], bool] = lambda: False) -> bool:
    """No answer means no: a script in a terminal must not wait for ever."""
    if not (state.lacks_finals and is_attended()):
        return False
    click.echo(f"Time the finalists first? [y/N, no after {_PATIENCE_S} s] ", nl=False, err=True)
    for _ in range(10 * _PATIENCE_S):
        if is_urgent():
            break
        if select.select([0], [], [], 0.1)[0]:
            return sys.stdin.readline().strip().lower() in ("y", "yes")
    click.echo(err=True)
    return False
