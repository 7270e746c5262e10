import gzip
import os
import random
import subprocess
from pathlib import Path

import pytest

from gpumon.errors import InputError
from gpumon.formats.tuner_logs import follow
from gpumon.formats.tuner_logs.follow import LogFollower


def lines(*steps):
    text = "".join(f"{step:6} 1.00 ms run, 2.00 loss, 3.00 GFLOPS\n" for step in steps)
    return text.encode()


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def drain(follower):
    entries = follower.read()
    while follower.is_behind:
        entries += follower.read()
    return [entry.step for entry in entries]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.log"


@pytest.fixture
def follower(path):
    follower = LogFollower(path)
    yield follower
    follower.close()


def test_a_file_is_awaited_read_from_its_start_and_followed(path, follower):
    assert (drain(follower), follower.identity) == ([], None)
    append(path, lines(1, 2) + lines(3)[:20])
    assert drain(follower) == [1, 2]
    assert follower.identity == (path.stat().st_dev, path.stat().st_ino)
    append(path, lines(3)[20:] + lines(4).rstrip())
    assert drain(follower) == [3]
    assert [entry.step for entry in follower.close()] == [4]
    assert follower.read() == follower.close() == []


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_long_log_is_read_a_part_at_a_time(path, follower, monkeypatch, pack):
    monkeypatch.setattr(follow, "MAX_READ_BYTES", 1000)
    append(path, pack(lines(*range(300))) + pack(lines(*range(300, 500))))
    first = [entry.step for entry in follower.read()]
    assert len(first) <= 1000 / len(lines(0))
    assert follower.is_behind
    assert first + drain(follower) == list(range(500))


def test_a_renamed_file_is_read_for_as_long_as_the_job_writes_to_it(path, follower):
    with path.open("ab", 0) as old:
        old.write(lines(1))
        assert drain(follower) == [1]
        old.write(lines(2) + lines(4)[:20])
        path.rename(path.with_suffix(".1"))
        append(path, lines(3))
        assert drain(follower) == [2, 3]
        assert follower.identity[1] == path.stat().st_ino
        old.write(lines(4)[20:])
        assert drain(follower) == [4]
    path.with_suffix(".1").rename(path)
    assert drain(follower) == []


def test_a_table_goes_on_in_the_next_file(path, follower):
    path.touch()
    follower.read()
    old = path.rename(path.with_suffix(".1"))
    path.touch()
    follower.read()
    append(old, b"AUTOTUNE bmm(8x8, 8x8)\n")
    append(path, b"  triton_bmm_1 0.0100 ms 100.0%\n")
    assert [trial.kernel for trial in follower.read()] == ["bmm"]


@pytest.mark.parametrize("count", [1, 3, 200])
def test_truncation_is_seen_however_far_the_file_has_grown_back(path, follower, count):
    append(path, lines(1, 2, 3) + lines(4)[:20])
    assert drain(follower) == [1, 2, 3]
    path.write_bytes(lines(*range(10, 10 + count)))
    assert drain(follower) == list(range(10, 10 + count))


def test_the_same_text_is_new_once_the_file_was_seen_empty(path, follower):
    for data, steps in ((lines(1), [1]), (b"", []), (lines(1), [1])):
        path.write_bytes(data)
        assert drain(follower) == steps


@pytest.mark.parametrize("is_seen_empty", [False, True])
def test_a_line_goes_on_after_a_hole(path, follower, is_seen_empty):
    with path.open("wb", 0) as job:
        for step in (1, 3):
            job.write(lines(step) + lines(step + 1)[:20])
            assert drain(follower) == [step]
            os.truncate(path, 0)
            if is_seen_empty:
                assert drain(follower) == []
            job.write(lines(step + 1)[20:])
            assert drain(follower) == [step + 1]


def test_text_after_a_large_hole_is_found(path, follower):
    with path.open("wb", 0) as job:
        job.write(lines(1))
        assert drain(follower) == [1]
        os.truncate(path, 0)
        job.seek(20_000_000)
        job.write(lines(2))
        assert drain(follower) == [2]


def test_a_deleted_file_is_still_read_and_so_is_its_successor(path, follower):
    with path.open("ab", 0) as job:
        assert drain(follower) == []
        path.unlink()
        job.write(lines(1))
        assert drain(follower) == [1]
    append(path, lines(2))
    assert drain(follower) == [2]


def test_old_files_are_let_go(path, follower):
    before = len(list(Path("/proc/self/fd").iterdir()))
    for step in range(40):
        append(path, lines(step))
        assert drain(follower) == [step]
        path.unlink()
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + follow.MAX_FILES


def test_the_output_of_a_process_is_read_past_its_exit(path):
    with path.open("wb") as output:
        job = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=output)
    follower = LogFollower(Path(f"/proc/{job.pid}/fd/1"))
    job.communicate(lines(1, 2), timeout=10)
    assert (drain(follower), follower.problem) == ([1, 2], None)
    follower.close()


@pytest.mark.parametrize(("make", "words"), [(os.mkdir, "folder"), (os.mkfifo, "pipe")])
def test_what_is_not_a_file_is_refused(path, follower, make, words):
    make(path)
    with pytest.raises(InputError, match=words):
        LogFollower(path)
    assert follower.read() == []
    assert words in follower.problem


def test_a_terminal_is_refused():
    ends = os.openpty()
    with pytest.raises(InputError, match="terminal"):
        LogFollower(Path(os.ttyname(ends[1])))
    for end in ends:
        os.close(end)


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
def test_an_unreadable_file_is_refused(path):
    path.touch(mode=0)
    with pytest.raises(InputError, match="Permission denied"):
        LogFollower(path)


@pytest.mark.parametrize("seed", range(30))
def test_any_history_gives_each_entry_once(path, follower, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(follow, "MAX_READ_BYTES", rng.choice([50, 700, 100_000]))
    mode = rng.choice(["ab", "wb"])
    job = path.open(mode, 0)
    seen, count = drain(follower), 0
    for turn in range(40):
        more = rng.randrange(40)
        job.write(lines(*range(count, count + more)))
        count += more
        event = rng.choice(["read", "rename", "delete", "truncate", "nothing"])
        if event == "read":
            seen += [entry.step for entry in follower.read()]
        elif event == "truncate":
            seen += drain(follower)
            os.truncate(path, 0)
        elif event != "nothing":
            seen += drain(follower) if turn % 3 == 0 else [step.step for step in follower.read()]
            path.unlink() if event == "delete" else path.rename(path.with_suffix(f".{turn}"))
            job.close()
            job = path.open(mode, 0)
    job.close()
    assert seen + drain(follower) == list(range(count))
