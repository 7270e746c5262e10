"""Errors that are shown to the user as they are, with no traceback."""


class GpumonError(Exception):
    """Something failed, and the message says what and what to do next."""

    exit_code = 1


class InputError(GpumonError):
    """The user's arguments, spec or files cannot be used."""

    exit_code = 2
