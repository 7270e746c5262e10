"""The cap that would contain a leak."""

from gpumon.units import GIB, MIB

_USABLE = 0.7
_ROOM_TO_GROW = 1.25


def round_down(size_bytes: float) -> int:
    """To a size that people would type."""
    step = next(each for each in (GIB, 128 * MIB, 16 * MIB, MIB, 1) if size_bytes >= 4 * each)
    return int(size_bytes // step * step)


def fitting_cap(
    ceiling_bytes: float, others_bytes: float, fresh_bytes: float, peak_bytes: float, workers: int
) -> tuple[int, int] | None:
    """The most workers, up to ``workers``, that fit the limit, and the cap to give them.

    A worker retires only after its candidate, so it may hold its cap plus that candidate's peak.
    The cap also leaves it room to work, and keeps such a peak under the kill at 1.5 times.
    """
    least_bytes = max(_ROOM_TO_GROW * (fresh_bytes + peak_bytes), 2 * peak_bytes, MIB)
    for count in range(workers, 0, -1):
        cap_bytes = (_USABLE * ceiling_bytes - others_bytes) / count - peak_bytes
        if cap_bytes >= least_bytes:
            rounded = round_down(cap_bytes)
            return count, rounded if rounded >= least_bytes else int(cap_bytes // MIB * MIB)
    return None
