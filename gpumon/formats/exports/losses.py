"""How much of a run an export lacks."""

from gpumon.protocol.records import LIVE_STATES
from gpumon.runlog.folder import RunFolder
from gpumon.runlog.parts import standings, summary_of
from gpumon.runlog.segments import list_segments
from gpumon.runlog.source import Source


def verify(source: Source) -> None:
    """Reading a table misses what only a checksum shows, such as a changed name of a column."""
    if source.path and not source.request.is_parent:
        if list_segments(source.path):
            from gpumon.runlog.past.overview import read_index

            read_index(source.path).check(source.path, source.damage)
    else:
        source.snapshot()


def count_losses(source: Source, readable: int | None = None) -> None:
    """Add to the damage that reading has met. ``readable`` counts the trials that it gave."""
    folder, expected = source.path and RunFolder.open(source.path), 0
    if folder and (summary := summary_of(folder)).state not in LIVE_STATES:
        # An interrupted run's summary may be later than a journal that was copied or never synced.
        expected = summary.done if summary.state != "interrupted" else 0
        for part in standings(folder) if folder.meta.request.is_parent else ():
            if part.state == "absent" and source.own_folder:
                name = f"{source.request.part_kind} {part.index}"
                source.damage.lose(f"{name} is missing: it never started, or its folder is gone.")
    if not source.damage.losses and (readable is None or readable >= expected):
        return
    expected = max(expected, source.snapshot().done)
    readable = sum(map(len, source.trial_tables()))  # again, since the run may have gone on
    if (missing := expected - readable) > 0:
        source.damage.lose(f"{missing:,} of the run's {expected:,} trials could not be read.")
