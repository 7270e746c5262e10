"""A run's state as bytes, so that it can be stored or sent in place of the events that made it."""

import base64
import sys
import zlib
from array import array
from collections import UserDict
from typing import Any, TypeVar, get_args

import msgspec

from gpumon.legacy import packed_state
from gpumon.state.series import Numbers

VERSION = 2
"""A new field needs only a default. Another change needs a new version, and a legacy reader."""
_MAX_UNPACKED_BYTES = 512 << 20
_WIDTH = array("d").itemsize

_Packed = TypeVar("_Packed")


def _encode(value: Numbers | UserDict[Any, Any]) -> object:
    if isinstance(value, UserDict):  # as pairs, since a key of JSON must be text
        return list(value.data.items())
    raw = value.tobytes()  # like bytes of each number go together, and then pack far smaller
    planes = [raw[offset::_WIDTH] for offset in range(_WIDTH)]
    ordered = planes if sys.byteorder == "little" else planes[::-1]
    return base64.b64encode(zlib.compress(b"".join(ordered), 1)).decode()


def _decode(kind: Any, encoded: Any) -> object:
    if kind is not array:
        pair: Any = tuple[get_args(kind.__orig_bases__[0])]  # type: ignore[misc]
        return kind(msgspec.convert(encoded, list[pair], str_keys=True))
    planes = _inflate(base64.b64decode(encoded))
    raw, count = bytearray(len(planes)), len(planes) // _WIDTH
    for offset in range(_WIDTH):
        raw[offset::_WIDTH] = planes[offset * count : (offset + 1) * count]
    values = array("d", raw)
    if sys.byteorder != "little":
        values.byteswap()
    return values


def _inflate(packed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(packed, _MAX_UNPACKED_BYTES)
    if not inflater.eof:
        raise ValueError("it is cut short, or too large")
    return content


def pack(value: object) -> bytes:
    """For a state, its parts, or anything made of them."""
    return bytes([VERSION]) + zlib.compress(msgspec.json.encode(value, enc_hook=_encode), 2)


def unpack(packed: bytes, kind: type[_Packed]) -> _Packed:
    """Raises ValueError for bytes that are damaged, or of a later release."""
    if packed[:1] not in (bytes([VERSION]), bytes([packed_state.VERSION])):
        raise ValueError("it was packed by another release")
    try:
        content = _inflate(packed[1:])
        if packed[0] == packed_state.VERSION:
            content = msgspec.json.encode(packed_state.upgraded(content, kind), enc_hook=_encode)
        return msgspec.json.decode(content, type=kind, dec_hook=_decode)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
