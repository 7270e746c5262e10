"""What every record is built from."""

from typing import Annotated

import msgspec

# A line may come from anywhere. One with a number that no sum could take is damaged.
Whole = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Real = Annotated[float, msgspec.Meta(gt=-1e30, lt=1e30)]
Word = Annotated[str, msgspec.Meta(pattern=r"^[a-z][a-z0-9_]*\Z")]
"""One of a few choices, to which a later release may add."""


class Value(msgspec.Struct, frozen=True, omit_defaults=True):
    """A part of a message."""
