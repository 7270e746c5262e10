"""Dropping a big log's other output before Python sees it. Arrow's RE2 is many times quicker.

A backend never imports this: it must stay small, and meets a log a little at a time.
"""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpumon.formats.prefixes import COLOUR
from gpumon.formats.tuner_logs import inductor
from gpumon.formats.tuner_logs.reader import HINTS

# RE2 neither has nor needs the look-behinds by which a hint starts on a rare character.
_HINT = "|".join(re.sub(r"^[^(]*\(\?<=([^)]*)\)", r"\1", hint) for hint in HINTS)
_LINE_FEED, _ESCAPE = 0x0A, 0x1B


def skimmed(block: bytes) -> bytes:
    """``block`` of UTF-8 without those of its whole lines that the parser would pass over."""
    block = block.replace(b"\0", b"").replace(b"\t", b" ")
    if b"\xa0" in block:
        block = block.replace(b"\xc2\xa0", b" ")
    codes = np.frombuffer(block, np.uint8)
    ends = np.concatenate([[0], np.flatnonzero(codes == _LINE_FEED) + 1, [len(block)]])
    offsets = pa.py_buffer(ends.astype(np.int32))
    lines = pa.Array.from_buffers(pa.binary(), len(ends) - 1, [None, offsets, pa.py_buffer(block)])
    keep = np.zeros(len(lines), bool)
    keep[_matches(lines)] = True
    if _ESCAPE in block:
        coloured = np.unique(np.searchsorted(ends, np.flatnonzero(codes == _ESCAPE), "right") - 1)
        buffers = [None, pa.py_buffer(coloured.astype(np.int64))]
        these = lines.take(pa.Array.from_buffers(pa.int64(), len(coloured), buffers))
        keep[coloured[_matches(pc.replace_substring_regex(these, COLOUR.pattern, ""))]] = True
    for index in np.flatnonzero(keep).tolist():
        if b"g autotuning" in block[ends[index] : ends[index + 1]]:
            keep[index : index + inductor.MAX_WAIT_LINES + 2] = True  # its reason may say anything
    keep[[0, -1]] = True  # they go on in other blocks
    spans = zip(ends[:-1][keep].tolist(), ends[1:][keep].tolist(), strict=True)
    return b"".join(block[start:end] for start, end in spans)


def _matches(lines: Any) -> list[int]:
    # Arrow's conversions to and from NumPy would import pandas, where that is installed.
    return list(pc.indices_nonzero(pc.match_substring_regex(lines, _HINT)).to_pylist())
