"""The text of a file, however it was encoded, packed or ended. It streams, at any size."""

import codecs
import gzip
import itertools
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumon.errors import InputError
from gpumon.formats.prefixes import Prefix, strip_colours
from gpumon.units import MIB, format_size

MAX_LINE_CHARACTERS = 1_000_000
FREE_UNPACKED_BYTES = 128 * MIB
MAX_PACKING = 100  # beyond that. Logs shrink 5 to 30 times, and gzip bombs 1,000 times
MAX_BYTES = 128 * MIB  # of a file that is held whole
MAX_LINES = 5_000_000

_CHUNK_BYTES = MIB
_HEAD_CHARACTERS = 256 << 10
_HEAD_LINES = 400
_HOLE = bytes(_CHUNK_BYTES)
_GZIP = b"\x1f\x8b"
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
    _GZIP: "packed twice. Unpack it first",
    b"PAR1": "a packed Parquet file. Unpack it first",
}
_ZEROS = re.compile("\0+")
_LOST = "(lost)"
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_NEVER_PRINTED = re.compile(r"[\x01-\x06\x10-\x19\x1c-\x1f]")
_BINARY_SHARE = 0.02
_NOT_UTF8 = re.compile("[\udc80-\udcff]+")


def first_bytes(path: Path, count: int) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise InputError(f"{path} is a folder. Name a file in it.")
        # Opening a pipe or a terminal could wait for ever.
        if not stat.S_ISREG(mode):
            raise InputError(f"{path} is a pipe or a device. Save its contents to a file first.")
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot read {path}: {error.strerror or error}.")


@dataclass(frozen=True)
class Text:
    lines: list[str]  # without their ends
    ended: bool  # whether the last line has its end. If not, it may have been cut


class TextFile:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, plain or gzipped, with any line ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_packed = first_bytes(path, len(_GZIP)) == _GZIP
        self.is_incomplete = False
        """Once it has been read: its gzip stream stops short."""
        self.ended = True
        """False while ``lines`` gives a last line that has no end."""
        first = next(self._blocks(), b"")
        for start, what in _NOT_TEXT.items():
            if first.startswith(start):
                raise InputError(f"{path} is {what}.")
        if first[257:262] == b"ustar":
            raise InputError(f"{path} is a tar archive. Unpack it first.")
        self._encoding = _encoding_of(first)
        self.head = next(self._decoded([first])).strip("\0\x1a")[:_HEAD_CHARACTERS]
        if not self.head.strip() and len(first) < _CHUNK_BYTES:
            raise self._damaged() if self.is_incomplete else InputError(f"{path} is empty.")
        if len(_NEVER_PRINTED.findall(self.head)) > _BINARY_SHARE * len(self.head):
            self._refuse_binary(self.head, 0)
        lines = _with_plain_ends(strip_colours(self.head)).split("\n", _HEAD_LINES)[:_HEAD_LINES]
        self._prefix = Prefix.of(lines)
        self.first_lines = list(map(self._prefix.remove, lines)) if self._prefix else lines
        """As ``lines`` gives them, except that the last may be cut."""
        if self.is_packed:  # unpacking alone is quick, so a bomb is refused before it is parsed
            for _ in itertools.islice(self._blocks(), FREE_UNPACKED_BYTES // _CHUNK_BYTES + 1):
                pass

    @property
    def has_prefix(self) -> bool:
        return self._prefix is not None

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def chunks(self) -> Iterator[str]:
        """The text as it was written, in pieces that may end anywhere."""
        return self._decoded(self._blocks())

    def _decoded(self, blocks: Iterable[bytes]) -> Iterator[str]:
        is_utf8 = self._encoding == "utf-8"
        # Never finalised, so a character that was cut at the end is dropped.
        decoder = codecs.getincrementaldecoder(self._encoding)(
            "surrogateescape" if is_utf8 else "replace"
        )
        for block in blocks:
            text = decoder.decode(block)
            if not text.isascii():
                text = _as_windows_meant(text).replace("\ufeff", "")  # joined files hold many marks
            yield text

    def utf8_blocks(self) -> Iterator[bytes]:
        """The same, undecoded where that can be saved. They may hold bytes that are not UTF-8."""
        return self._blocks() if self._encoding == "utf-8" else map(str.encode, self.chunks())

    def lines(self) -> Iterator[str]:
        """A table's lines, without their ends, colours or common prefix."""
        rest, count, self.ended = "", 0, True
        if self._prefix:
            self._prefix.writers.clear()
        for chunk in itertools.chain(self.chunks(), [None]):
            text = rest + (chunk or "")
            # A line's end may go on in the next chunk. A crash leaves zeros, and DOS a Ctrl-Z.
            text = _ZEROS.sub("\0", text) if "\0" in text else text
            whole = text.rstrip("\0\x1a" if chunk is None else "\r\0\x1a")
            lines = _with_plain_ends(whole).split("\n")
            self._refuse_binary("\n".join(lines), count)
            if max(map(len, lines)) > MAX_LINE_CHARACTERS:
                at = next(at for at, each in enumerate(lines, 1) if len(each) > MAX_LINE_CHARACTERS)
                raise self.error(count + at, f"longer than {MAX_LINE_CHARACTERS:,} characters.")
            rest = lines.pop() + ("" if chunk is None else text[len(whole) :][:_CHUNK_BYTES])
            yield from self._cleaned(lines, count)
            count += len(lines)
        if rest:
            self.ended = False
            yield from self._cleaned([rest], count)

    def whole(self) -> Text:
        lines: list[str] = []
        size = 0 if self.is_packed else self.path.stat().st_size
        if size <= MAX_BYTES:
            size = 0
            for line in self.lines():
                lines.append(line)
                size += len(line) + 1
                if len(lines) > MAX_LINES:
                    cause = f"has more than {MAX_LINES:,} lines"
                    raise InputError(f"{self.path} {cause}. Split it or thin it out.")
                if size > MAX_BYTES:
                    break
        if size > MAX_BYTES:
            cause = f"{'unpacks to' if self.is_packed else 'holds'} more than"
            raise InputError(
                f"{self.path} {cause} {format_size(MAX_BYTES)}. Split it or thin it out."
            )
        if self.is_incomplete:
            raise self._damaged()
        return Text(lines, self.ended)

    def _cleaned(self, lines: list[str], before: int) -> Iterator[str]:
        for number, line in enumerate(lines, before + 1):
            line = strip_colours(line).lstrip("\0")
            if "\0" in line:  # a crash cut it, and the next line was joined to it
                line = _LOST
            if self._prefix:
                line = self._prefix.remove(line)
                if len(self._prefix.writers) > 1:
                    first, second, *_ = self._prefix.writers
                    cause = f"{first!r} and {second!r} both wrote here. Give each its own file."
                    raise self.error(number, cause)
            yield line

    def _refuse_binary(self, text: str, before: int) -> None:
        if control := _CONTROL.search(text):
            line = before + text.count("\n", 0, control.start()) + 1
            raise self.error(line, "this is binary data, not text.")

    def _damaged(self) -> InputError:
        return InputError(f"{self.path} is a damaged or incomplete gzip file. Copy it again.")

    def _blocks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                unpacker, total = gzip.GzipFile(fileobj=file) if self.is_packed else None, 0
                while block := self._unpack(unpacker) if unpacker else file.read(_CHUNK_BYTES):
                    total += len(block)
                    if total > max(FREE_UNPACKED_BYTES, MAX_PACKING * file.tell()):
                        raise InputError(
                            f"{self.path} unpacks to more than {format_size(FREE_UNPACKED_BYTES)}, "
                            f"and {MAX_PACKING} times its size. If you trust it, unpack it first."
                        )
                    if block != _HOLE:  # as a log has that was truncated under its writer
                        yield block
        except (gzip.BadGzipFile, zlib.error):
            raise self._damaged() from None
        except OSError as error:
            raise _unreadable(self.path, error) from None

    def _unpack(self, unpacker: gzip.GzipFile) -> bytes:
        block = bytearray()
        try:  # a piece at a time, since `read` would lose what came before a cut
            while len(block) < _CHUNK_BYTES and (
                piece := unpacker.read1(_CHUNK_BYTES - len(block))
            ):
                block += piece
        except EOFError:
            self.is_incomplete = True
        return bytes(block)


def _with_plain_ends(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _as_windows_meant(text: str) -> str:
    """Bytes that are not UTF-8 are taken as Windows-1252."""
    try:
        text.encode()  # much quicker than a search for them
    except UnicodeEncodeError:
        return _NOT_UTF8.sub(
            lambda found: found[0].encode(errors="surrogateescape").decode("cp1252", "replace"),
            text,
        )
    return text


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = start[0:400:2], start[1:400:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.7 * len(zeros) and others.count(0) < 0.1 * len(others):
            return encoding
    return "utf-8"
