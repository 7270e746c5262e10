"""The name and the note that the user gave a run."""

import os

import msgspec

from gpumon import redact
from gpumon.errors import InputError, explaining
from gpumon.protocol.values import Value
from gpumon.runlog.files import read_json_or_none, write_whole
from gpumon.runlog.folder import RunFolder, Summary
from gpumon.runlog.privacy import without_secrets
from gpumon.units import printable

MAX_NAME, MAX_NOTE = 100, 4000
"""In characters."""
_LABEL_FILE = "label.json"


class Label(Value, frozen=True):
    """``label.json``."""

    name: str = ""
    note: str = ""


def _tidy(name: str, note: str) -> Label:
    name, note = (printable(each.encode(errors="replace").decode()) for each in (name, note))
    return Label(" ".join(name.split()), note.strip())


def label_of(folder: RunFolder) -> Label:
    label = read_json_or_none(folder.path / _LABEL_FILE, Label) or Label()
    return _tidy(label.name[:MAX_NAME], label.note[:MAX_NOTE])


def name_of(folder: RunFolder, summary: Summary | None = None) -> str:
    """The user's name for it, else its plan's, else its spec's or job's."""
    return label_of(folder).name or (summary or folder.last_status()).name or folder.name


def annotate(folder: RunFolder, name: str | None = None, note: str | None = None) -> Label:
    """None leaves one as it is, and an empty text clears it. A live run is not disturbed."""
    was = label_of(folder)
    label = _tidy(was.name if name is None else name, was.note if note is None else note)
    label = without_secrets(label, redact.Secrets((), os.environ).hide)
    for what, text, most in (("name", label.name, MAX_NAME), ("note", label.note, MAX_NOTE)):
        if len(text) > most:
            raise InputError(f"That {what} has {len(text):,} characters. The limit is {most:,}.")
    with explaining(f"write to {folder.path}"):
        write_whole(folder.path / _LABEL_FILE, msgspec.json.encode(label) + b"\n")
    return label
