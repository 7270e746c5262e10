"""Programs that others wrote do the same under `gpumon run`, with tight caps, as without it."""

import importlib.util
import random
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from probe_support import probe_fixture  # noqa: F401
from support import Run, gpumon

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
SYSTEM_PYTHON = "/usr/bin/python3"


def compare(command, *caps, outcome=lambda done: done.stdout):
    """The plain run's outcome, and how many workers the wrapped run replaced."""
    plain = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert plain.returncode == 0, plain.stdout + plain.stderr
    wrapped = gpumon("run", "--out", "run", *caps, "--", *command, stdin=subprocess.DEVNULL)
    assert outcome(wrapped) == outcome(plain)
    return outcome(plain), len(Run("run").notices("restart"))


def write(name, text):
    Path(name).write_text(textwrap.dedent(text))
    return name


@pytest.mark.parametrize(
    ("suite", "cases", "left_out"),
    [
        # What is left out compares PIDs, asserts a duration, or only sleeps.
        ("test_multiprocessing_fork", ["WithProcessesTestPool*"], ["*_lifetime", "test_async*"]),
        (
            "test_concurrent_futures",
            ["ProcessPoolFork[EIP]*", "ProcessPoolForkFailing*", "ProcessPoolSpawnInitializer*"],
            ["test_max_tasks_per_child", "test_map_timeout"],
        ),
    ],
)
def test_cpython_s_own_tests_of_pools(suite, cases, left_out):
    if subprocess.run([SYSTEM_PYTHON, "-c", f"import test.{suite}"]).returncode:
        pytest.skip("Debian has CPython's tests in libpython3.11-testsuite")
    chosen = [*(f"--match={each}" for each in cases), *(f"--ignore={each}" for each in left_out)]
    passed, replaced = compare(
        [SYSTEM_PYTHON, "-m", "test", "-v", suite, *chosen],
        *("--max-tasks", 5),
        outcome=lambda done: re.findall(r"^test_\w+ \(\S+\)|^OK.*", done.stdout, re.MULTILINE),
    )
    assert len(passed) > 20 and replaced > 10


def test_joblib_with_arrays_that_it_maps_and_a_leak():
    write(
        "tasks.py",
        """
        import resource
        import numpy as np
        hoard = []
        def total(array, row):
            hoard.append(np.ones(1 << 20))
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            return float(array[row].sum()), peak_mib
        """,
    )
    script = """
        import sys, joblib, numpy as np, tasks
        array = np.arange(6e5).reshape(60, -1)
        calls = (joblib.delayed(tasks.total)(array, row) for row in range(60))
        totals, peaks = zip(*joblib.Parallel(2, batch_size=1)(calls))
        print(totals, joblib.Parallel(2)(joblib.delayed(lambda n: -n)(n) for n in range(50)))
        open("peak", "w").write(str(max(peaks)))
    """
    _, replaced = compare([sys.executable, write("job.py", script)], "--max-rss", "130M")
    assert replaced >= 3 and int(Path("peak").read_text()) < 160


@needs_torch
def test_a_data_loader_and_a_pool_that_returns_tensors():
    script = """
        import numpy as np, torch, torch.multiprocessing
        torch.manual_seed(0), np.random.seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        own = np.random.default_rng(1)

        class Noise(torch.utils.data.Dataset):
            def __len__(self): return 12
            def __getitem__(self, n): return torch.rand(2) + n

        @torch.no_grad()
        def task(n):
            return model(torch.randn(4)), np.random.rand(), own.random()

        with torch.multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(task, range(8), 1))
        print(*torch.utils.data.DataLoader(Noise(), 2, shuffle=True, num_workers=2))
    """
    _, replaced = compare([sys.executable, write("job.py", script)], "--max-tasks", 2)
    assert replaced >= 2


@needs_torch
def test_torchrun_with_two_ranks():
    script = """
        import multiprocessing, torch, torch.distributed as dist
        with multiprocessing.get_context("fork").Pool(1) as pool:
            numbers = pool.map(abs, range(-4, 0), 1)
        dist.init_process_group("gloo")
        total = torch.tensor(numbers) * (dist.get_rank() + 1)
        dist.all_reduce(total)
        if not dist.get_rank():
            print(total.tolist())
        dist.destroy_process_group()
    """
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed, replaced = compare([*launch, *local, write("job.py", script)], "--max-tasks", 1)
    assert printed == "[12, 9, 6, 3]\n" and replaced >= 6


RANDOM_JOB = """
    import concurrent.futures, multiprocessing, random, threading
    prices, guard, hoard, count, dice = {{"tea": 2}}, threading.Lock(), [], 0, random.Random(1)

    def seed():
        random.seed(7)
        print("seeded")

    def beat():
        seed()
        threading.Thread(target=time.sleep, args=[99], daemon=True).start()

    def task(n):
        global count
        hoard.append(b"x" * (4 << 20))
        count += 1
        with guard:
            print("task", n)
            return n, {result}

    if __name__ == "__main__":
        context = multiprocessing.get_context("{method}")
        if {has_thread}:
            threading.Thread(target=time.sleep, args=[99], daemon=True).start()
        pool = {pool}
        results = list(pool.map(task, [0]))
        wait_at("cap")
        with guard:
            prices["tea"] = 99
            results += pool.map(task, range(12), chunksize={chunk})
        pool.shutdown() if hasattr(pool, "shutdown") else (pool.close(), pool.join())
        print(results)
"""


@pytest.mark.parametrize("seed", range(24))
def test_no_mix_of_pool_state_and_cap_changes_the_output(probe, seed):
    choose = random.Random(seed).choice
    initializer = choose([None, None, "seed", "seed", "beat"])
    result = choose(["prices['tea']", "count", "dice.random()", "len(hoard)", "0"])
    script = probe.script(
        RANDOM_JOB.format(
            method=choose(["fork", "spawn", "forkserver"]),
            has_thread=choose([False, True]),
            chunk=choose([1, 2, 5]),
            result=result + (", random.random()" if initializer else ""),
            pool=choose(
                [
                    f"context.Pool(1, {initializer})",
                    f"concurrent.futures.ProcessPoolExecutor(1, context, {initializer})",
                ]
            ),
        )
    )
    cap = choose([{"max_tasks": 1}, {"max_tasks": 3}, {"max_rss_bytes": 40 << 20}])
    is_late = choose([False, False, True])
    if not is_late:
        probe.control(**cap)
    running = probe.start(script)
    probe.until(lambda: probe.reached("cap"))
    probe.control(**cap)
    probe.release("cap")
    printed = probe.finish(running)
    plain = subprocess.run(
        [sys.executable, script], cwd=probe.folder, capture_output=True, text=True
    )
    assert (printed, probe.errors) == (plain.stdout, plain.stderr)
    assert probe.of("retired") or probe.of("kept")
    if not is_late and initializer != "beat" and result != "len(hoard)":
        assert not probe.of("kept")
