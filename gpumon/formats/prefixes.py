"""What launchers, loggers and terminals add to a program's lines."""

import functools
import re
from collections.abc import Sequence

MAX_PREFIX = 300

COLOUR = re.compile(r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\(B)")
# Only what names a process counts, since the rest of a prefix changes from line to line.
_WRITER = re.compile(
    r"""
      (?:rank|worker|process|pid|gpu|node|task|default)[-_ =:]{0,2}\d{1,9}  # torchrun, Ray, vLLM
    | \[\d{1,9}(?:,\d{1,9})?\]  # mpirun, syslog
    | \[pod/[^\] ]{1,120}\]  # kubectl
    | ^\ {0,8}\d{1,6}:(?=\ )  # srun
    | ^[a-z][\w.-]{0,60}[-_]\d{1,4}(?=\ {1,40}\|)  # docker compose
    | (?<=\.\d{6}\ )\d{1,20}(?=\ [\w/.]{1,120}\.py:)  # the PID in torch's own prefix
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_PART = re.compile(
    r"""\ {0,8}(?:
      \[[^\[\]]{1,120}\](?:<std\w{3}>)?:?  # torchrun, mpirun, kubectl, most loggers
    | \([^()]{0,80}pid=[^()]{1,60}\)  # Ray
    | (?:\d{4}[-/]\d\d[-/]\d\d[T\ ]|[A-Z][a-z]{2}\ [\ \d]\d\ )?
      \d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[-+]\d\d:?\d\d)?(?=\ )
    | \d{1,6}:(?=\ )  # srun
    | [a-z][\w.-]{0,60}[-_]\d{1,4}\ {1,40}\|  # docker compose
    | (?:[\w.-]{1,60}\ )?[\w.-]{1,60}\[\d{1,9}\]:  # syslog
    | (?:DEBUG|INFO|WARNING|WARN|ERROR)(?::[\w.]{1,60}:|:|(?=\ ))
    | (?<=\ )[-|](?=\ )
    )\ {0,8}""",
    re.VERBOSE | re.ASCII,
)
# Not a time's zone, nor the unit of the cell after it, as in 10:00:00,300 MiB.
_WORDS = re.compile(r'[#" ]*(?!(?:[A-Z]{2,5}|[ap]m) ?[,;\t]|[kKMG]i?B\b)[^\W\d]|[{}]')
_MAX_PARTS = 8
_PREFIXED_SHARE = 0.9


def strip_colours(text: str) -> str:
    return COLOUR.sub("", text) if "\x1b" in text else text


@functools.lru_cache(maxsize=256)
def writer_in(prefix: str) -> str:
    """The rank or process that it names, or ""."""
    return " ".join(_WRITER.findall(prefix))


def _part_ends(line: str, most: int) -> list[int]:
    ends = [0]
    while len(ends) <= most and (part := _PART.match(line, ends[-1])):
        ends.append(part.end())
    return ends[1:]


def prefix_parts(lines: Sequence[str]) -> int:
    """How many parts stand before each line of a table.

    A row's own timestamp looks like one, so they are counted before words, such as the header.
    """
    filled = [line for line in lines[:-1] if line.strip()]  # the last may be cut
    ends = [_part_ends(line, _MAX_PARTS) for line in filled]
    worded = (
        len(each)
        for line, each in zip(filled, ends, strict=True)
        if each and _WORDS.match(line, each[-1])
    )
    parts = min(worded, default=0)
    return parts if sum(len(each) >= parts for each in ends) >= _PREFIXED_SHARE * len(ends) else 0


def split_prefix(line: str, parts: int) -> tuple[str, str]:
    """The process that wrote the line, or "", and the rest of the line."""
    end = max(_part_ends(line, parts), default=0)
    return writer_in(line[:end]), line[end:]
