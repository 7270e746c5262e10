import os
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumon.sensors import memory, processes


@given(st.binary(max_size=15))
def test_a_process_may_have_any_name(name):
    process = processes.parse_stat(b"12 (" + name + b") S 3 4 5" + b" 0" * 15 + b" 777 0 0\n")
    assert (process.pid, process.parent_pid, process.session, process.start_ticks) == (
        12,
        3,
        5,
        777,
    )


@pytest.mark.parametrize("kernel_lists_children", [processes._KERNEL_LISTS_CHILDREN, False])
def test_a_tree_reads_as_psutil_reads_it(monkeypatch, kernel_lists_children):
    monkeypatch.setattr(processes, "_KERNEL_LISTS_CHILDREN", kernel_lists_children)
    command = ["sh", "-c", "cat; true"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as shell:
        shell.stdin.write(b"ready\n")
        shell.stdout.readline()
        (cat,) = psutil.Process(shell.pid).children()
        assert {shell.pid, cat.pid} <= set(processes.descendant_pids(os.getpid()))
        assert processes.read_rss_bytes(cat.pid) == pytest.approx(cat.memory_info().rss, rel=0.2)
    assert processes.read_rss_bytes(shell.pid) is None


@pytest.mark.parametrize(
    ("files", "limit", "available"),
    [
        ({}, 8192, 4096),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": "3000\n",
                "sys/fs/cgroup/job/memory.current": "2500\n",
                "sys/fs/cgroup/job/memory.stat": "anon 1\ninactive_file 1000\n",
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
