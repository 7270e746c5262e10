import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from gpumon.protocol.events import Notice, encode
from gpumon.runlog.journal import JournalWriter
from gpumon.runlog.reader import FolderReader

EVENTS = [Notice(n, "k", "é") for n in range(3)]
WHOLE = b"".join(map(encode, EVENTS))
LINE = len(WHOLE) // 3


@given(st.sampled_from([0, LINE - 2, LINE - 1, LINE, 2 * LINE - 1]) | st.integers(0, len(WHOLE)))
def test_readers_before_and_after_a_crash_agree_wherever_it_cut_the_journal(cut):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal.jsonl")
        path.write_bytes(WHOLE[:cut])
        follower = FolderReader(path.parent)
        survived = list(follower.events())
        assert survived == EVENTS[: (cut + 1) // LINE]
        from_cursor = FolderReader(path.parent, follower.cursor)
        writer, later = JournalWriter(path), Notice(9, "k", "later")
        writer.append(later)
        writer.close()
        assert list(follower.events()) == list(from_cursor.events()) == [later]
        assert list(FolderReader(path.parent).events()) == [*survived, later]
