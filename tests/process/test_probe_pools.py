"""A job's own workers retire between tasks, and no task is lost."""

import collections
import textwrap
import time

import pytest
from probe_support import every_python, needs_version, probe_fixture  # noqa: F401
from support import MIB

TASKS = """
import multiprocessing, multiprocessing.pool, threading
KEPT = []

def square(n):
    return n * n

def pid(_):
    return os.getpid()

def leak(_):
    KEPT.append(b"x" * (20 << 20))
    return os.getpid()

def take(numbers):
    KEPT.append(numbers.get())

if __name__ == "__main__":
"""


def job(body):
    return TASKS + textwrap.indent(textwrap.dedent(body), "    ")


def tasks_by_worker(probe):
    return collections.Counter(each["from"] for each in probe.of("task") if each["busy"])


@every_python
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_closing_pool_loses_nothing_to_a_cap(probe, python, method):
    probe.control(max_tasks=2)
    body = """
        pool = multiprocessing.get_context(sys.argv[1]).Pool(2)
        results = [pool.imap(square, range(4)), pool.imap_unordered(square, range(4))]
        mapped, failing = pool.map_async(square, range(3), 1), pool.apply_async(square, ["x"])
        pool.close()
        pool.join()
        print(*map(sorted, results), mapped.get(), failing.successful())
    """
    assert probe.run(job(body), method, python=python) == (
        "[0, 1, 4, 9] [0, 1, 4, 9] [0, 1, 4] False\n"
    )
    done = tasks_by_worker(probe)
    assert sum(done.values()) == 12 and max(done.values()) == 2
    assert len(probe.of("task")) == 24
    assert {each["from"] for each in probe.of("worker")} >= set(done)
    retired = {each["pid"]: each["reason"] for each in probe.of("retired")}
    assert retired == {pid: "max_tasks" for pid, count in done.items() if count == 2}


def test_pools_that_end_in_every_way_never_hang(probe):
    probe.control(max_tasks=1)
    body = """
        for turn in range(30):
            with multiprocessing.get_context("fork").Pool(3, None, (), turn % 3 or None) as p:
                assert p.map(square, range(turn % 5), 1) == [n * n for n in range(turn % 5)]
                p.map_async(square, range(turn % 4), 1)
                if turn % 2:
                    p.close(), p.join()
    """
    probe.run(job(body))
    assert set(tasks_by_worker(probe).values()) == {1}, "a fresh worker does one task"


def test_a_leaking_worker_retires_at_its_cap(probe):
    probe.control(max_rss_bytes=65 * MIB)
    probe.run(job("with multiprocessing.Pool(1) as pool: pool.map(leak, range(9), 1)"))
    assert len(probe.of("retired")) >= 2 and max(tasks_by_worker(probe).values()) in (2, 3)
    for each in probe.of("retired"):
        assert each["reason"] == "max_rss" and 65 * MIB < each["rss_bytes"] < 90 * MIB


def test_a_request_retires_only_the_workers_that_began_before_it(probe):
    body = """
        with multiprocessing.Pool(1) as pool:
            for gate in "abc":
                wait_at(gate)
                print(len(set(pool.map(pid, range(4), 1))))
    """
    running = probe.start(job(body))
    first = probe.until(lambda: probe.of("worker"))[0]["from"]
    probe.control(retire={first: 0.0, 1: time.monotonic()})
    probe.release("a")
    probe.until(lambda: probe.reached("b") and len(probe.of("task")) == 8)
    probe.control(retire={first: time.monotonic()})
    probe.release("b")
    probe.until(lambda: probe.reached("c") and len(probe.of("task")) == 16)
    probe.control(retire_all_before=time.monotonic())
    probe.release("c")
    assert probe.finish(running).split()[0] == "1"
    workers = [each["from"] for each in probe.of("worker")]
    retired = [(each["pid"], each["reason"]) for each in probe.of("retired")]
    assert len(workers) == 3 and retired == [(pid, "request") for pid in workers[:2]]


@pytest.mark.parametrize("text", ["", "[]", '{"max_tasks": "many", "retire": 3}'])
def test_a_malformed_control_file_asks_for_nothing(probe, text):
    (probe.folder / "control.json").write_text(text)
    body = "with multiprocessing.Pool(1) as pool: print(len(set(pool.map(pid, range(4), 1))))"
    assert probe.run(job(body)) == "1\n"


def test_a_thread_pool_is_left_alone(probe):
    probe.control(max_tasks=1)
    probe.run(job("with multiprocessing.pool.ThreadPool(2) as pool: pool.map(square, range(9))"))
    assert [each["type"] for each in probe.messages] == ["hello", "hooked"]


def test_an_initializer_that_takes_from_a_queue_runs_once(probe):
    probe.control(max_tasks=1)
    body = """
        numbers = multiprocessing.Queue()
        numbers.put(0)
        with multiprocessing.Pool(1, take, [numbers]) as pool:
            print(len(set(pool.map(pid, range(4), 1))))
    """
    assert probe.run(job(body)) == "4\n"


def test_a_gpu_worker_is_kept_once_its_parent_has_started_cuda(probe, cuda):
    probe.control(max_tasks=1)
    body = """
        import torch
        with multiprocessing.get_context("fork").Pool(1, torch.cuda.init, (), 9) as pool:
            torch.cuda.init()
            print(len(set(pool.map(pid, range(4), 1))))
    """
    assert probe.run(job(body)) == "1\n"
    assert "has since started CUDA" in probe.of("kept")[0]["why"]


def test_a_worker_whose_tasks_use_the_gpu_is_replaced_unless_it_began_with_it(probe, cuda):
    probe.control(max_tasks=2)
    script = """
        import multiprocessing, torch
        def task(n): return torch.empty(4, device="cuda").is_cuda and os.getpid()
        for initializer in (None, torch.cuda.init):
            with multiprocessing.get_context("fork").Pool(1, initializer) as pool:
                print(len(set(pool.map(task, range(4), 1))))
    """
    assert probe.run(script) == "2\n1\n", probe.of("kept")
    assert [each["remedy"] for each in probe.of("kept") if "CUDA" in each["why"]] == ["opt_in"]


def test_a_compile_pool_that_cannot_be_capped_is_named(probe):
    folder = probe.folder / "torch/_inductor/compile_worker"
    folder.mkdir(parents=True)
    (probe.folder / "torch/__init__.py").write_text("__version__ = '2.8.0'")
    (folder / "subproc_pool.py").write_text("class SubprocMain: pass")
    probe.run("import torch._inductor.compile_worker.subproc_pool")
    (hooked,) = [each for each in probe.of("hooked") if each["tuner"] == "inductor_pool"]
    assert (hooked["tuner"], hooked["version"]) == ("inductor_pool", "2.8.0") and hooked["problem"]


@needs_version("torch", "2.9")
def test_inductor_s_compile_workers_are_capped_within_a_burst_and_restarted_when_idle(probe):
    probe.control(max_tasks=3)
    running = probe.start("""
        import operator
        from torch._inductor.compile_worker.subproc_pool import SubprocPool
        pool = SubprocPool(2)
        futures = [pool.submit(operator.mul, n, n) for n in range(20)]
        failing = pool.submit(operator.truediv, 1, 0)
        assert [future.result() for future in futures] == [n * n for n in range(20)]
        assert "ZeroDivisionError" in str(failing.exception())
        wait_at("uncapped")
        pool.quiesce(), pool.wakeup()
        Path("pid").write_text(str(pool.submit(os.getpid).result()))
        wait_at("idle")
        assert pool.submit(os.getpid).result() != int(Path("pid").read_text())
        pool.submit(time.sleep, 600), pool.submit(time.sleep, 600), pool.submit(time.sleep, 600)
        pool.shutdown()
    """)
    probe.until(lambda: probe.reached("uncapped") and len(probe.of("task")) == 42)
    # A job that was handed over before a worker's last one ended may still go to that worker.
    assert max(tasks_by_worker(probe).values()) <= 4
    assert {each["reason"] for each in probe.of("retired")} == {"max_tasks"}
    probe.control()
    probe.release("uncapped")
    probe.until(lambda: probe.reached("idle"))
    pid = int((probe.folder / "pid").read_text())
    probe.control(retire={pid: time.monotonic()})
    probe.until(lambda: (pid, "request") in [(r["pid"], r["reason"]) for r in probe.of("retired")])
    probe.release("idle")
    probe.finish(running)
    assert {each["pool"] for each in probe.of("worker")} == {"inductor"}
    assert {each["pid"] for each in probe.of("retired")} <= {w["from"] for w in probe.of("worker")}
