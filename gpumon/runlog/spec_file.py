"""Reading a spec's text, without running it."""

import os
from pathlib import Path

from gpumon import redact
from gpumon.errors import InputError
from gpumon.units import MIB

_MAX_BYTES = 4 * MIB


def read_spec(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file. A spec is one Python file.")
        with path.open("rb") as file:
            source = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if len(source) > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_BYTES // MIB} MiB for a spec.")
    return source


def spec_without_secrets(source: bytes) -> bytes:
    hidden = redact.Secrets((), os.environ).hide_in_code(source.decode(errors="surrogateescape"))
    return hidden.encode(errors="surrogateescape")
