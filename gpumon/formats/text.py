"""The lines of a text file, however it was encoded, packed or ended."""

import codecs
import gzip
import io
import re
import stat
import zlib
from dataclasses import dataclass
from pathlib import Path

from gpumon.errors import InputError
from gpumon.units import MIB, format_size

MAX_BYTES = 128 * MIB  # on disk, and again once unpacked
MAX_LINE_CHARACTERS = 1_000_000
MAX_LINES = 5_000_000

# UTF-32 first: its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save the sheet as CSV",
    b"\xfd7zXZ\x00": "packed with xz. Unpack it first",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it first",
    b"BZh91AY": "packed with bzip2. Unpack it first",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


@dataclass(frozen=True)
class Text:
    lines: list[str]  # without their ends
    ended: bool  # whether the last line has its end. If not, it may have been cut


def read_text(path: Path) -> Text:
    """Read UTF-8, UTF-16, UTF-32 or Windows-1252, plain or gzipped, with any line ends."""
    data = _read_bytes(path)
    if data.startswith(b"\x1f\x8b"):
        data = _unpack(path, data)
    for start, what in _NOT_TEXT.items():
        if data.startswith(start):
            raise InputError(f"{path} is {what}.")
    # A crash can leave zeros after the text, and DOS tools a Ctrl-Z. Joined files hold many marks.
    text = _decode(data).rstrip("\0\x1a").replace("\ufeff", "")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(f"{path}, line {line}: this is binary data, not text.")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines. Split it or thin it out.")
    lines = text.split("\n")
    if max(map(len, lines)) > MAX_LINE_CHARACTERS:
        line = next(at for at, each in enumerate(lines, 1) if len(each) > MAX_LINE_CHARACTERS)
        raise InputError(f"{path}, line {line}: longer than {MAX_LINE_CHARACTERS:,} characters.")
    return Text(lines, ended=False) if lines[-1] else Text(lines[:-1], ended=True)


def _too_large(path: Path, verb: str) -> InputError:
    return InputError(f"{path} {verb} more than {format_size(MAX_BYTES)}. Split it or thin it out.")


def _read_bytes(path: Path) -> bytes:
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise InputError(f"{path} is a folder. Name a file in it.")
        # Opening a pipe or a terminal could wait for ever.
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is a pipe or a device. Save its contents to a file first.")
        if status.st_size > MAX_BYTES:
            raise _too_large(path, "holds")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _unpack(path: Path, packed: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(packed)) as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged or incomplete gzip file. Copy it again.") from None
    if len(data) > MAX_BYTES:
        raise _too_large(path, "unpacks to")
    return data


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = data[0:400:2], data[1:400:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.7 * len(zeros) and others.count(0) < 0.1 * len(others):
            return data.decode(encoding, errors="replace")
    try:
        # Not final, so a character that was cut at the end does not change the whole reading.
        return codecs.getincrementaldecoder("utf-8")().decode(data, final=False)
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
