"""Open files, /dev/shm and memfds: what is read of real processes, and what is made of it."""

import ctypes
import dataclasses
import mmap
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from support import GIB, MIB, wait_for

from gpumon.backend.sampling.holdings import HoldingsMeter
from gpumon.findings.gpu_growth import GpuGrowth
from gpumon.findings.judge import Judge
from gpumon.findings.kinds import finding, in_words
from gpumon.findings.lookups import Lookups
from gpumon.findings.regions import Regions, shares_of
from gpumon.findings.words.leaks import GpuLeak
from gpumon.protocol import events
from gpumon.protocol.limits import Limits
from gpumon.protocol.metrics import MEMFD, SHM
from gpumon.protocol.records import Job, Request, Setup
from gpumon.sensors import descriptors, heap, shared_memory
from gpumon.sensors.heap import read_makeup
from gpumon.sensors.shared_memory import SharedScanner, writer_of
from gpumon.sensors.stacks.runtime import Unreadable
from gpumon.sensors.tree import Tree

CHILD = """
import ctypes, mmap, os, resource, socket, sys, threading
libc, kept, M = ctypes.CDLL(None), [], 1 << 20
libc.malloc.restype = ctypes.c_void_p

def filled(size):
    return ctypes.memset(libc.malloc(size), 1, size)

def holes(size):
    for block in [filled(size) for _ in range(8 * M // size)]:
        libc.realloc(ctypes.c_void_p(block), 32)

def mapped(flags, file=-1):
    kept.append(mmap.mmap(file, 8 * M, flags=flags))
    kept[-1][::4096] = bytes(2048)

for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@pytest.fixture
def child():
    """Starts a Python that does what it is told."""
    started = []

    def start():
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [sys.executable, "-c", CHILD], stdin=pipe, stdout=pipe, text=True
        )

        def do(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n"
            wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)

        do.pid = process.pid
        started.append(process)
        do("pass")
        return do

    yield start
    for process in started:
        process.communicate()


@pytest.fixture
def folder():
    made = Path("/dev/shm", f"gpumon-test-x{uuid.uuid4().hex}")
    made.mkdir()
    yield made
    for file in made.iterdir():
        file.unlink()
    made.rmdir()


def test_a_job_has_what_it_holds_or_once_wrote_to_and_nothing_that_it_only_reads(child, folder):
    job, other, scanner = child(), child(), SharedScanner()
    (folder / "before").write_bytes(bytes(MIB))

    def held():
        found = scanner.scan([job.pid], folder)
        return [found.by_pid[metric][job.pid] / MIB for metric in (SHM, MEMFD)], found

    assert held()[0] == [0, 0]
    other(f"f = open('{folder}/theirs', 'wb'); os.posix_fallocate(f.fileno(), 0, M)")
    job(f"a, b = open('{folder}/theirs'), open('{folder}/before', 'r+')")
    assert held()[0] == [0, 0]
    job(f"f = open('{folder}/gone_1', 'wb', 0); os.unlink(f.name); f.write(bytes(M))")
    job(f"g = open('{folder}/gone_2', 'wb', 0); g.write(bytes(2 * M))")
    job("m = os.memfd_create('ring'); os.write(m, bytes(4 * M)); os.dup(m); os.ftruncate(m, M * M)")
    sizes, found = held()
    assert sizes == [3, 4] and found.unnamed[job.pid] == 5 * MIB
    assert found.patterns == {SHM: f"{folder}/gone_*", MEMFD: "/memfd:ring"}
    job("f.close(); g.close()")
    assert held()[0] == [2, 4]
    (folder / "gone_2").unlink()
    assert held()[0] == [0, 4]
    job(f"with open('{folder}/part_{job.pid}_1', 'wb') as f: os.posix_fallocate(f.fileno(), 0, M)")
    assert held()[0] == [1, 4]
    job("b.seek(0, 2); b.write('x' * 2 * M); b.flush()")
    assert held()[0] == [3, 4], "a file that was there before counts by what it has gained"


def test_a_cap_counts_no_shared_page_twice_and_none_that_is_only_mapped(child, folder):
    job, meter = child(), HoldingsMeter()
    members = [Tree().add_root(job.pid)]
    job("m = os.memfd_create('ring'); os.posix_fallocate(m, 0, 16 * M)")
    job("n = os.memfd_create('sparse'); os.ftruncate(n, 64 * M)")
    job("libc.mmap(None, ctypes.c_size_t(64 * M), 3, 1, n, ctypes.c_size_t(0)); os.close(n)")
    # Other programs may free theirs meanwhile, which would be taken off.
    meter.shared = dataclasses.replace(SharedScanner().scan([job.pid], folder), host_bytes=0)
    assert meter.unseen_bytes(members) == 16 * MIB
    job("kept.append(mmap.mmap(m, 0)); kept[-1].write(bytes(16 * M))")
    assert meter.unseen_bytes(members) < 8 * MIB
    os.kill(job.pid, signal.SIGKILL)
    os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
    assert meter.unseen_bytes(members) == 0, "they went with it, whatever the last scan saw"


@pytest.mark.parametrize(
    ("amounts", "writer"),
    [
        ([(1, 100), (9, 1000), (8, 3)], 1),
        ([(1, 104), (9, 200)], 1),
        ([(1, 200), (9, 100)], None),
        ([(1, 100), (9, 103)], None),
        ([(1, 10_000)], None),
        ([(1, 50)], None),
    ],
)
def test_a_file_that_was_never_seen_open_goes_only_to_its_one_likely_writer(amounts, writer):
    assert writer_of(100, amounts, [1, 2]) == writer


def test_a_job_keeps_its_usual_files_when_another_program_writes_as_much(folder, monkeypatch):
    job, other, scanner = os.getpid(), os.getppid(), SharedScanner()
    written = {job: 0, other: 0}
    monkeypatch.setattr(shared_memory, "_read_written", lambda pid: (written.get(pid, 0), 0))
    monkeypatch.setattr(shared_memory, "_device_of", lambda mount: 1)

    def held_after(name, *writers):
        (folder / name).write_bytes(bytes(MIB))
        written.update({pid: written[pid] + MIB for pid in writers})
        return scanner.scan([job], folder).named_bytes / MIB

    scanner.scan([job], folder)
    assert held_after("psm_1", job) == 1
    assert held_after("psm_2", job, other) == 2
    assert held_after("else_1", job, other) == held_after("psm_3", other) == 2


def test_open_files_are_counted_against_the_process_s_own_limit(child):
    job = child()
    before = descriptors.count(job.pid)
    job("resource.setrlimit(resource.RLIMIT_NOFILE, (300, 400))")
    job("kept += [socket.socket() for _ in range(100)]")
    assert (descriptors.count(job.pid) - before, descriptors.limit(job.pid)) == (100, 300)
    assert descriptors.newest_pattern(job.pid) == "sockets"
    assert descriptors.pattern_of(os.fsdecode(b"/data/\xff\x1b[1mpart7.bin")) == "/data/?part*"


def test_a_process_without_glibc_s_data_has_only_what_proc_gives(child, monkeypatch):
    job, read = child(), heap.read_bytes
    monkeypatch.setattr(heap, "read_bytes", lambda path: read(path).replace(b"/libc", b"/musl"))
    with Path(f"/proc/{job.pid}/mem").open("rb") as memory:
        makeup = read_makeup(job.pid, memory.fileno())
    assert makeup["private"] and makeup["python"] and "heap" not in makeup


@pytest.mark.parametrize(
    ("step", "inside", "outside"),
    [
        ("kept += [(n,) for n in range(100_000)]", "python", "private"),
        ("[filled(4000) for _ in range(2000)]", "heap", "main_heap"),
        ("kept.append(b'x' * 8 * M)", "heap", "private"),
        (
            "t = threading.Thread(target=filled, args=[8 * M]); t.start(); t.join()",
            "heap",
            "private",
        ),
        ("kept.append(0); holes(30_000 * len(kept))", "heap_free", "main_heap"),
        ("mapped(mmap.MAP_PRIVATE)", "mapped", "private"),
        ("mapped(mmap.MAP_SHARED)", "mapped", "mapped"),
        ("m = os.memfd_create(''); os.ftruncate(m, 8 * M); mapped(1, m)", "shared", "shared"),
        ("libc.malloc(64 * M); mapped(mmap.MAP_PRIVATE)", "private", "private"),
        ("kept.append(mmap.mmap(-1, 64 * M, flags=2)); filled(8 * M)", "private", "private"),
    ],
)
def test_the_kind_of_memory_that_grows_is_told_from_outside(child, step, inside, outside):
    job, points = child(), {True: [], False: []}
    memory = os.open(f"/proc/{job.pid}/mem", os.O_RDONLY)
    for time_s in range(3):
        job(step)
        for is_open, each in points.items():
            each.append((time_s, read_makeup(job.pid, memory if is_open else None)))
    os.close(memory)
    assert [next(iter(shares_of(each))) for each in points.values()] == [inside, outside]


class Watched:
    """A wrapped job of one process, a second at a time."""

    def __init__(self, shares=None):
        request = Request(None, "", "", limits=Limits(), job=Job("job", "job"))
        self.judge = Judge(request, Lookups(shares_of=lambda pid, since_s: shares or {}))
        self.judge.apply(events.ProcessStarted(0, "p1", 7, "main", "train.py"))
        self.time_s, self.found = 0, {}

    def second(self, rss=GIB, files=None, shm=None, others=0, memfd=None):
        self.time_s += 1
        values = {"rss_bytes": {"p1": rss}, "available_bytes": {"host": 60 * GIB - (memfd or 0)}}
        if files:
            values |= {"open_files": {"p1": files}, "open_files_limit": {"p1": 1024}}
        if shm is not None:
            values["shm_bytes"] = {"job": shm, "p1": shm}
            values["shm_size_bytes"] = {"host": 2 * GIB}
            values["shm_free_bytes"] = {"host": 2 * GIB - shm - others}
        if memfd:
            values["memfd_bytes"] = {"job": memfd, "p1": memfd}
        self.judge.apply(events.Sample(self.time_s, values))
        self.found |= {each.key: each for each in self.judge.findings() if each.kind != "stall"}


def left_s(found):
    return found.forecast.reached_in_s(found.forecast.bytes_per_s)


def test_open_files_are_a_note_then_an_alarm_and_stay_one_at_the_limit():
    job, levels = Watched(), {}
    for count in range(40, 1400, 2):
        job.second(files=min(count, 1024))
        if count in (60, 200, 600, 1398):
            levels[count] = [(f.level, f.active, round(left_s(f))) for f in job.found.values()]
    assert levels == {
        60: [],
        200: [("note", True, 412)],
        600: [("alarm", True, 212)],
        1398: [("alarm", True, 0)],
    }
    found = job.found["handle_leak", "Main"]
    assert (found.pid, found.region, found.bytes_per_s) == (7, "files", None)
    assert in_words(found).message.startswith("train.py (PID 7) leaks")


def test_shared_memory_is_forecast_against_what_others_leave_of_its_own_limit():
    job = Watched()
    for n in range(1, 101):
        job.second(shm=4 * n * MIB, others=GIB, memfd=16 * n * MIB)
    shm, memfd = job.found["leak", "/dev/shm"], job.found["leak", "memfd"]
    assert [(each.pid, each.region, each.level) for each in (shm, memfd)] == [
        (7, "shared", "alarm"),
        (7, "shared", "note"),
    ]
    assert left_s(shm) == pytest.approx(156, abs=2) and left_s(memfd) == pytest.approx(3740, abs=9)


def test_a_full_mount_is_the_job_s_trouble_only_if_it_filled_it():
    beside, filler = Watched(), Watched()
    for n in range(1, 60):
        beside.second(shm=48 * MIB + n % 3 * MIB, others=min(100 * n, 1998) * MIB)
        filler.second(shm=2 * GIB)
    assert not beside.found
    assert [(each.level, in_words(each).message[:41]) for each in filler.found.values()] == [
        ("alarm", "train.py (PID 7) holds 2 GiB in /dev/shm.")
    ]


def test_shared_pages_that_rss_shows_too_are_one_finding_which_levels_off():
    job = Watched({"shared": 1})
    for n in range(1, 200):
        job.second(rss=GIB + min(n, 60) * 4 * MIB, shm=min(n, 60) * 4 * MIB)
    assert [(key, each.has_levelled) for key, each in job.found.items()] == [
        (("leak", "/dev/shm"), True)
    ]


@pytest.mark.parametrize(
    ("shares", "region", "advice"),
    [
        ({"heap_free": 0.7, "python": 0.3}, "heap_free", "70% of it is in freed heap"),
        ({"main_heap": 1}, None, "It is in malloc's heap, in use or freed."),
        ({"private": 1}, None, "It is in private memory."),
        ({}, None, "If it is a leak"),
    ],
)
def test_a_leak_names_no_more_of_its_region_than_was_measured(shares, region, advice):
    job = Watched(shares)
    for n in range(60):
        job.second(rss=GIB + 4 * n * MIB)
    (found,) = job.found.values()
    found = replace(found, setup=Setup(False, False))
    assert found.region == region and in_words(found).advice.startswith(advice)


@pytest.mark.parametrize(
    ("rates", "region"),
    [
        ((6, 4, 0), "gpu_tensors"),
        ((4, 6, 0), "gpu_cache"),
        ((3, 0, 7), "gpu_other"),
        ((0, 0, 0), None),
    ],
)
def test_a_gpu_s_leak_is_in_the_band_that_grows_most(rates, region):
    growth = GpuGrowth(10, {}, dict(zip(("tensors", "cache", "outside"), rates, strict=True)))
    found = finding("GPU 0", GpuLeak("job", "GPU 0", growth.notable_bands()), {"gpu": "G"}, pid=7)
    assert Regions(Lookups()).placed(found).region == region


def test_a_gpu_s_leak_in_no_known_band_has_advice_after_a_job_with_no_workers():
    found = finding("GPU 0", GpuLeak("job", "GPU 0"), {"gpu": "G"}, setup=Setup(False, False))
    assert in_words(found, True).advice == "Look for tensors or buffers that stay on the GPU."


def test_no_page_that_is_not_resident_is_brought_in():
    page = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    with Path("/proc/self/mem").open() as own, Path("/proc/self/pagemap").open() as pages:
        memory = heap._Resident(own.fileno(), pages.fileno())
        with pytest.raises(Unreadable):
            memory.read(address, 2)
        page.write(b"in")
        assert memory.read(address, 2) == b"in"
