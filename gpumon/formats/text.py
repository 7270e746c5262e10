"""The text of a file, however it was encoded, packed or ended. It streams, at any size."""

import gzip
import io
import itertools
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

import webencodings

from gpumon.errors import InputError, explaining
from gpumon.formats.prefixes import prefix_parts, split_prefix, strip_colours
from gpumon.units import MIB, format_size

MAX_LINE_CHARACTERS = 1_000_000
FREE_UNPACKED_BYTES = 128 * MIB
MAX_PACKING = 100  # beyond that. Logs shrink 5 to 30 times, and gzip bombs 1,000 times

_CHUNK_BYTES = MIB
_HEAD_CHARACTERS = 256 << 10
_HEAD_LINES = 400
_HOLE = bytes(_CHUNK_BYTES)
_GZIP = b"\x1f\x8b"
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
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_NEVER_PRINTED = re.compile(r"[\x01-\x06\x10-\x19\x1c-\x1f]")
_BINARY = "this is binary data, not text."
_BINARY_SHARE = 0.02


def first_bytes(path: Path, count: int) -> bytes:
    with explaining(f"read {path}"):
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise InputError(f"{path} is a folder. Name a file in it.")
        # Opening a pipe or a terminal could wait for ever.
        if not stat.S_ISREG(mode):
            raise InputError(f"{path} is a pipe or a device. Save its contents to a file first.")
        with path.open("rb") as file:
            return file.read(count)


class TextFile:
    """UTF-8, or UTF-16 with its byte order mark. Plain or gzipped, with any line ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_packed = first_bytes(path, len(_GZIP)) == _GZIP
        self.is_incomplete = False
        """Once it has been read: its gzip stream stops short."""
        first = next(self._blocks(), b"")
        for sign, what in _NOT_TEXT.items():
            if first.startswith(sign):
                raise InputError(f"{path} is {what}.")
        if first[257:262] == b"ustar":
            raise InputError(f"{path} is a tar archive. Unpack it first.")
        start = next(self.chunks(), "").strip("\0\x1a")
        self.head = start[:_HEAD_CHARACTERS]
        if not self.head.strip() and len(first) < _CHUNK_BYTES:
            raise self._damaged() if self.is_incomplete else InputError(f"{path} is empty.")
        lines = list(map(_cleaned, start.split("\n", _HEAD_LINES)[:_HEAD_LINES]))
        if len(_NEVER_PRINTED.findall(self.head)) > _BINARY_SHARE * len(self.head):
            raise self.error(1, _BINARY)
        self.prefix_parts = prefix_parts(lines)
        self.first_lines = [split_prefix(line, self.prefix_parts)[1] for line in lines]
        """Without their ends, colours or common prefix. The last may be cut."""
        if self._is_packed:  # unpacking alone is quick, so a bomb is refused before it is parsed
            for _ in itertools.islice(self._blocks(), FREE_UNPACKED_BYTES // _CHUNK_BYTES + 1):
                pass

    def error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {cause}")

    def chunks(self) -> Iterator[str]:
        """The text in pieces that may end anywhere, with a line feed for every line's end."""
        ends = io.IncrementalNewlineDecoder(None, translate=True)
        for chunk in webencodings.iter_decode(self._blocks(), webencodings.UTF8)[0]:
            # Files that were joined hold many marks.
            yield ends.decode(chunk.replace("\ufeff", "").replace("\r\r\n", "\n"))
        yield ends.decode("", final=True)

    def utf8_blocks(self) -> Iterator[bytes]:
        """With its own line ends. UTF-8 is not decoded, so some of its bytes may be invalid."""
        chunks, encoding = webencodings.iter_decode(self._blocks(), webencodings.UTF8)
        return self._blocks() if encoding is webencodings.UTF8 else map(str.encode, chunks)

    def lines(self) -> Iterator[str]:
        """A table's lines, without colours or common prefix. Only the last may lack its end."""
        first_writer = ""
        for number, line in enumerate(self._split(), 1):
            if len(line) - line.endswith("\n") > MAX_LINE_CHARACTERS:
                raise self.error(number, f"longer than {MAX_LINE_CHARACTERS:,} characters.")
            if not line.rstrip("\n").isprintable():
                if _CONTROL.search(line):
                    raise self.error(number, _BINARY)
                line = _cleaned(line)
            if self.prefix_parts:
                writer, line = split_prefix(line, self.prefix_parts)
                first_writer = first_writer or writer
                if writer and writer != first_writer:
                    cause = f"{first_writer!r} and {writer!r} both wrote here."
                    raise self.error(number, f"{cause} Give each its own file.")
            yield line

    def _split(self) -> Iterator[str]:
        rest = ""
        for chunk in self.chunks():
            text = rest + chunk
            *lines, rest = (_ZEROS.sub("\0", text) if "\0" in text else text).split("\n")
            yield from [f"{line}\n" for line in lines]
            if len(rest) > MAX_LINE_CHARACTERS:
                break
        if rest := rest.rstrip("\0\x1a"):  # a crash leaves zeros at the end, and DOS a Ctrl-Z
            yield rest

    def _damaged(self) -> InputError:
        return InputError(f"{self.path} is a damaged or incomplete gzip file. Copy it again.")

    def _blocks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                unpacker, total = gzip.GzipFile(fileobj=file) if self._is_packed else None, 0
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
            raise InputError(f"Cannot read {self.path}: {error.strerror or error}.") from None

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


def _cleaned(line: str) -> str:
    """Zeros within a line mean that a crash cut it, and that the next line was joined to it."""
    line = strip_colours(line).lstrip("\0")
    return "(lost)\n" if "\0" in line else line
