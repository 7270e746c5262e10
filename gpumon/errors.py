"""Errors that are shown to the user as they are, with no traceback."""

import contextlib
from collections.abc import Iterator


class GpumonError(Exception):
    """Something failed, and the message says what and what to do next."""

    exit_code = 1
    code: str | None = None
    """Recorded with a run that the error ends, for viewers that never see the error's class."""


class InputError(GpumonError):
    """The user's arguments, spec or files cannot be used."""

    exit_code = 2


class DiskFullError(InputError):
    """A run cannot begin, since its disk or its user's quota has no room."""


class ChangedSweepError(InputError):
    """A resume is refused for changes that ``--allow-changes`` would accept."""

    code = "needs_allow_changes"


@contextlib.contextmanager
def explaining(action: str, kind: type[GpumonError] = InputError) -> Iterator[None]:
    """Turns the system's refusal into an error such as ``Cannot read x: Permission denied.``"""
    try:
        yield
    except OSError as error:
        raise kind(f"Cannot {action}: {error.strerror or error}.") from None
