import os
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumon.protocol import metrics
from gpumon.protocol.records import Gpu
from gpumon.sensors import amd, attribution, gvisor, memory, processes, signals, visible
from gpumon.sensors.clocks import Clocks, Lapse, lapse
from gpumon.sensors.tree import Tree


@given(st.binary(max_size=15))
def test_a_process_may_have_any_name(name):
    process = processes.parse_stat(b"12 (" + name + b") S 3 4 5" + b" 0" * 15 + b" 777 0 0\n")
    assert (process.pid, process.parent_pid, process.session, process.start_ticks) == (
        12,
        3,
        5,
        777,
    )


@pytest.fixture
def thread_id():
    thread = threading.Thread(target=(done := threading.Event()).wait)
    thread.start()
    yield thread.native_id
    done.set()
    thread.join()


def test_a_thread_is_no_process_wherever_it_is_listed(thread_id, monkeypatch):
    def as_in_gvisor(path, real=processes.read_bytes):
        if path.endswith("/children"):
            return real(path) + b" %d" % thread_id
        return real(path).replace(b" -1 ", b" 0 ") if path.endswith("/stat") else real(path)

    monkeypatch.setattr(processes, "read_bytes", as_in_gvisor)
    monkeypatch.setattr(processes, "listed_pids", lambda: {os.getpid(), thread_id})
    assert thread_id not in processes.child_pids(os.getpid())
    assert [each.pid for each in processes.all_processes()] == [os.getpid()]
    thread, tree = processes.read_process(thread_id), Tree()
    tree.add_stray(thread)
    assert thread.is_thread and tree.add_root(thread_id) is None and not tree.members
    assert not signals.send(thread_id, thread.start_ticks, 0)


def test_a_program_s_number_is_inherited_by_a_fork_and_changed_by_exec():
    script = """
import os, subprocess
from gpumon.sensors.gvisor import read_program
if not (fork := os.fork()):
    os._exit(read_program(os.getpid()) == read_program(os.getppid()))
with subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
    cat.stdin.write(b"x"), cat.stdout.read(1)
    assert read_program(cat.pid) not in (0, read_program(os.getpid()))
assert os.waitpid(fork, 0)[1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_gvisor_s_rss_leaves_mapped_files_out_as_soon_as_they_appear(monkeypatch):
    smaps = []

    def map_in(mode, name, mib, anonymous=False):
        smaps.append(
            f"1000-2000 {mode} 00000000 00:0a {len(smaps)} {name}\nSize: 9 kB\n"
            f"Rss: {mib << 10} kB\nPss: 9 kB\nAnonymous: {anonymous * mib << 10} kB\n"
        )

    monkeypatch.setattr(gvisor, "read_bytes", lambda _: "".join(smaps).encode())
    mappings = gvisor.Mappings(1)
    map_in("rw-p", "", 100, anonymous=True)
    map_in("rw-s", "/dev/shm/batch (deleted)", 30)
    assert mappings.without_files(130 << 20) == 130 << 20
    map_in("r-xp", "/lib/libtorch.so", 2000)
    map_in("r--s", "/data/tokens.bin", 500)
    assert mappings.without_files(2630 << 20) == 130 << 20
    assert mappings.without_files(0) == 0


def test_amd_s_slowdowns_hold_until_its_counters_move():
    slowdowns = amd._Slowdowns()
    readings = [(0, 500), (1000, 900), (1000, 900), (2000, 905), (10, 0), (1010, 0)]
    tables = [{"accumulation_counter": n, "hbm_thm_residency_acc": hot} for n, hot in readings]
    assert list(map(slowdowns.read, tables)) == [None, metrics.HEAT, metrics.HEAT, 0, 0, 0]


@pytest.mark.parametrize(
    ("files", "limit", "available"),
    [
        ({}, 8192, 4096),
        (
            {
                "proc/version": "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016\n",
                "proc/meminfo": "MemTotal: 8 kB\nMemAvailable: 0 kB\nAnonPages: 3 kB\n"
                "Mapped: 5 kB\nShmem: 1 kB\n",
            },
            8192,
            5120,
        ),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": "3000\n",
                "sys/fs/cgroup/job/memory.current": "2500\n",
                "sys/fs/cgroup/job/memory.stat": "anon 1\ninactive_file 600\nactive_file 400\n",
            },
            3000,
            1500,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/abc\n0::/\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "2000\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "500\n",
            },
            2000,
            1500,
        ),
    ],
)
def test_the_limit_is_the_tightest_of_ram_and_cgroups(tmp_path, files, limit, available):
    for name, text in {"proc/meminfo": "MemTotal: 8 kB\nMemAvailable: 4 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    room = memory.HostMemory(tmp_path).read()
    assert (room.limit_bytes, room.available_bytes) == (limit, available)


@pytest.mark.parametrize(
    ("files", "limit", "available", "overrun"),
    [
        ({"job/memory.high": 3000, "job/memory.current": 3100}, 3000, 0, "throttle"),
        ({"memory.high": 2000, "job/memory.max": 3000}, 2000, 4096, "throttle"),
        ({"job/memory.high": 3000, "job/memory.max": 2000}, 2000, 4096, "kill"),
        ({"job/memory.high": "max", "job/memory.oom.group": 0}, 8192, 4096, "kill"),
        ({"job/memory.max": 3000, "job/memory.oom.group": 1}, 3000, 4096, "kill_all"),
        ({"memory.oom.group": 1}, 8192, 4096, "kill_all"),
        (
            {
                "job/memory.max": 4000,
                "job/memory.current": 4000,
                "job/memory.stat": "slab_reclaimable 1500\nslab_unreclaimable 9\nslab 1509",
            },
            4000,
            1500,
            "kill",
        ),
    ],
)
def test_the_limits_that_clusters_set(tmp_path, files, limit, available, overrun):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/meminfo": "MemTotal: 8 kB\nMemAvailable: 4 kB", "proc/self/cgroup": "0::/job"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    room = memory.HostMemory(tmp_path).read()
    assert (room.limit_bytes, room.available_bytes, room.overrun) == (limit, available, overrun)


def test_swap_and_the_cgroup_s_own_oom_kills_are_read(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 8 kB\nSwapTotal: 4 kB\nSwapFree: 1 kB\n",
        "proc/vmstat": "oom_kill 9\n",
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.events": "oom 5\noom_kill 2\noom_group_kill 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    host = memory.HostMemory(tmp_path)
    assert (host.read().swap_used_bytes, host.oom_kills()) == (3072, 2)
    (tmp_path / "sys/fs/cgroup/job/memory.events").unlink()
    assert host.oom_kills() == 9


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (Clocks(1, 1, 1), Lapse(0, 0, 0)),
        (Clocks(1, 601, 601), Lapse(0, 600, 0)),
        (Clocks(1, 1, -3599), Lapse(0, 0, -3600)),
        (Clocks(31, 31, 31), Lapse(30, 0, 0)),
    ],
)
def test_a_suspend_a_set_clock_and_a_freeze_are_told_apart(later, expected):
    assert lapse(Clocks(0, 0, 0), later, expected_s=1) == expected


NVIDIA = [Gpu(f"GPU-{n * 4}", i, "A", bus=f"0000:0{i}:00") for i, n in enumerate(("a1", "a2", "b"))]
AMD = [
    Gpu(f"amd{i}", i, "M", vendor="amd", hip_id=hip, hip_uuid=f"GPU-{i:016x}")
    for i, hip in enumerate((2, 0, 1))
]


@pytest.mark.parametrize(
    ("gpus", "environment", "indices"),
    [
        (NVIDIA, {}, [0, 1, 2]),
        (NVIDIA, {"CUDA": "2, 0"}, [2, 0]),
        (NVIDIA, {"CUDA": ""}, []),
        (NVIDIA, {"CUDA": "1,-1,0"}, [1]),
        (NVIDIA, {"CUDA": "1,7,0"}, [1]),
        (NVIDIA, {"CUDA": "GPU-b,GPU-a2"}, [2, 1]),
        (NVIDIA, {"CUDA": "GPU-a"}, []),
        (NVIDIA, {"HIP": "1", "ROCR": "1"}, [0, 1, 2]),
        (AMD, {}, [1, 2, 0]),
        (AMD, {"HIP": "2"}, [0]),
        (AMD, {"CUDA": "1"}, [2]),
        (AMD, {"HIP": "0", "CUDA": "1"}, [1]),
        (AMD, {"ROCR": "2,1", "HIP": "1"}, [2]),
        (AMD, {"ROCR": "GPU-0000000000000002,0"}, [2, 1]),
    ],
)
def test_visible_devices_map_to_physical_cards(gpus, environment, indices):
    variables = {f"{name}_VISIBLE_DEVICES": value for name, value in environment.items()}
    assert [gpu.index for gpu in visible.in_order(gpus, variables)] == indices
    marked = visible.marked(gpus, variables)
    assert [gpu.index for gpu in marked if gpu.visible] == sorted(indices)


def test_cuda_s_order_of_unlike_cards_is_not_guessed():
    gpus = [*NVIDIA, Gpu("GPU-c", 3, "B", bus="0000:09:00", model_id=5)]
    environment = {"CUDA_VISIBLE_DEVICES": "0"}
    assert {gpu.visible for gpu in visible.marked(gpus, environment)} == {None}
    assert visible.identify(gpus, "GPU-c", None, environment).index == 3
    environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    assert visible.in_order(gpus, environment) == gpus[:1]


def test_pytorch_s_rocm_uuid_finds_its_card():
    assert visible.identify(AMD, "GPU-30303030-3030-3030-3030-303030303032", None, {}) == AMD[2]


@given(st.text(), st.text(), st.text())
def test_any_setting_gives_some_of_the_gpus_once(cuda, hip, rocr):
    names = (f"{vendor}_VISIBLE_DEVICES" for vendor in ("CUDA", "HIP", "ROCR"))
    environment = dict(zip(names, (cuda, hip, rocr), strict=True))
    for gpus in (NVIDIA, AMD):
        chosen = visible.in_order(gpus, environment)
        assert len(set(chosen)) == len(chosen) and set(chosen) <= set(gpus)


@pytest.mark.parametrize(
    ("listed", "users", "in_container", "job_bytes"),
    [
        ({1: 5, 2: 7, 50: 100}, set(), False, 12),
        ({50: 100}, set(), False, 0),
        ({50: 100}, {1}, False, None),
        ({1: None}, set(), False, None),
        (None, set(), False, None),
        ({1: 5, 999: 7}, set(), False, 5),
        ({1: 5, 999: 7}, set(), True, None),
        ({1: 5, 0: 7}, set(), True, 5),
        ({999: 7}, set(), False, None),
    ],
)
def test_a_job_s_gpu_memory_is_known_only_from_pids_that_are_ours(
    listed, users, in_container, job_bytes
):
    shares = attribution.attribute(listed, {1, 2}, users, lambda pid: pid < 100, in_container)
    assert shares.job_bytes == job_bytes
