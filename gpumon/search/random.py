"""The order of a random search. Workers list the space in it, so it needs only their library."""

import random


class Shuffle:
    """A seeded permutation of ``range(size)`` that takes no memory: a Feistel network."""

    def __init__(self, size: int, seed: str) -> None:
        self._size = size
        self._bits = max(2, ((size - 1).bit_length() + 1) // 2)
        generator = random.Random(seed)
        self._keys = [generator.getrandbits(self._bits + 64) | 1 for _ in range(6)]

    def __getitem__(self, index: int) -> int:
        mask = (1 << self._bits) - 1
        while True:
            left, right = index >> self._bits, index & mask
            for key in self._keys:
                left, right = right, left ^ ((right + key) ** 2 * key >> self._bits + 64 & mask)
            index = left << self._bits | right
            if index < self._size:  # otherwise walk on, round the cycle, until back in range
                return index

    def place_of(self, index: int) -> int:
        """The inverse."""
        mask = (1 << self._bits) - 1
        while True:
            left, right = index >> self._bits, index & mask
            for key in reversed(self._keys):
                left, right = right ^ ((left + key) ** 2 * key >> self._bits + 64 & mask), left
            index = left << self._bits | right
            if index < self._size:
                return index
