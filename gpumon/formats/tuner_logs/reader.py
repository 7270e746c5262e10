"""From a stream's bytes, in chunks of any size, to its entries."""

import codecs
import copy
import re
from collections.abc import Callable, Iterator

from gpumon.formats.prefixes import MAX_PREFIX, strip_colours
from gpumon.formats.tuner_logs import inductor, tinygrad, triton
from gpumon.formats.tuner_logs.entries import Entry
from gpumon.formats.tuner_logs.lines import Line

MAX_LINE_CHARACTERS = 16_384  # longer lines are skipped

# Each hint starts with a fixed and fairly rare character, which lets `re` skim for them all.
HINTS = (*inductor.HINTS, *triton.HINTS, *tinygrad.HINTS)
_HINT = re.compile("|".join(HINTS))


class TunerLogParser:
    """Reads one stream. Unknown lines are skipped; ``on_line`` hears of each of the others."""

    def __init__(self, on_line: Callable[[Line, list[Entry]], None] | None = None) -> None:
        self._on_line = on_line
        self.lines_read = 0
        """Those that looked like a tuner's, and were not too long."""
        self._inductor = inductor.InductorLines()
        self._triton = triton.TritonLines()
        self.unfinished = self._triton.unfinished
        self._tinygrad = tinygrad.TinygradLines()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._rest = ""  # since the last line feed or carriage return
        self._head: str | None = None  # of the line in hand, once it has had a carriage return

    @property
    def wants_every_line(self) -> bool:
        return self._inductor.wants_every_line

    def feed(self, data: bytes) -> list[Entry]:
        """The entries of the lines that ``data`` completes."""
        # Dropping zeros closes a file's holes, and turns the ASCII of UTF-16 or UTF-32 into UTF-8.
        text = self._decoder.decode(data.replace(b"\0", b""))
        text = text.replace("\ufeff", "").replace("\xa0", " ").replace("\t", " ")
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        entries = []
        if end:
            entries = self._read_block(self._rest + text[:end])
            self._rest = ""
        self._rest += text[end : end + MAX_LINE_CHARACTERS + 1 - len(self._rest)]
        return entries

    def close(self) -> list[Entry]:
        """What was waiting, and a last line with no end that is plainly whole. More may be fed."""
        entries = self._read_line(self._rest, self._head or "", ended=False)
        self.lines_read += bool(entries) and self._head is None
        self._rest, self._head = "", None
        self._decoder.reset()
        if (waiting := self._triton.release()) and self._on_line:
            self._on_line(Line("", "", "", ended=False), waiting)
        return entries + waiting

    def fork(self) -> "TunerLogParser":
        """A reader for a file that continues this one, perhaps in the middle of a table."""
        other = copy.deepcopy(self)
        other.close()
        return other

    def _read_block(self, block: str) -> list[Entry]:
        entries: list[Entry] = []
        for index, raw in self._promising_lines(block):
            head = None if index else self._head
            parts = raw.split("\r")
            self.lines_read += head is None and len(parts[0]) <= MAX_LINE_CHARACTERS
            for part in parts:
                entries += self._read_line(part, head or "", ended=True)
                head = part[:MAX_PREFIX] if head is None else head
        start = block.rfind("\n") + 1
        if start:
            self._head = None
        if self._head is None and start < len(block):
            self._head = block[start : start + MAX_PREFIX].partition("\r")[0]
        return entries

    def _promising_lines(self, block: str) -> Iterator[tuple[int, str]]:
        """The lines worth a look, and their indices. The others cost no step of Python."""
        plain = strip_colours(block)
        lines: list[str] = []
        at = index = 0
        while at < len(plain):
            if not self._inductor.wants_every_line:
                if not (hint := _HINT.search(plain, at)):
                    return
                index += plain.count("\n", at, hint.start())
                at = hint.start()
            lines = lines or block.split("\n")
            yield index, lines[index]
            at, index = plain.find("\n", at) + 1 or len(plain), index + 1

    def _read_line(self, raw: str, head: str, ended: bool) -> list[Entry]:
        if not raw or len(raw) > MAX_LINE_CHARACTERS:
            return []
        line = Line(strip_colours(raw), raw, head, ended)
        if _HINT.search(line.text):
            found = (
                self._tinygrad.read(line) or self._triton.read(line) or self._inductor.read(line)
            )
        elif self._inductor.wants_every_line:
            found = self._inductor.read(line)
        else:
            return []
        if self._on_line:
            self._on_line(line, found)
        return found
