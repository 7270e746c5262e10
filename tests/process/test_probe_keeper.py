"""A pool cannot tell that its worker has a keeper, and one with none is replaced with care."""

import os
import signal
import textwrap
import time

import psutil
import pytest
from probe_support import every_python, probe_fixture  # noqa: F401
from support import MIB, is_running

TASKS = """
import concurrent.futures, multiprocessing, random, signal, subprocess, threading
from concurrent.futures import ProcessPoolExecutor
prices, guard, hoard = {"tea": 2}, threading.Lock(), []

def pid(_):
    return os.getpid()

def leak(n):
    hoard.append(b"x" * (20 << 20))
    return n

def price(_):
    with guard:
        return prices["tea"], os.environ.get("MODE"), os.getcwd() == "/"

def roll(_):
    return random.randrange(1000)

def seed():
    random.seed(42)

def count_signals():
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"signal "))

def start_thread():
    os.write(1, b"init ")
    seed()
    threading.Thread(target=time.sleep, args=[99], daemon=True).start()

if __name__ == "__main__":
"""
ROLLS = "[654, 114, 25, 759, 281, 250]\n"


def job(body):
    return TASKS + textwrap.indent(textwrap.dedent(body), "    ")


def test_with_no_cap_a_pool_has_only_its_own_processes(probe):
    probe.control(stateless_workers=True)
    body = """
        with multiprocessing.Pool(1) as pool, ProcessPoolExecutor(1) as executor:
            pids = {*pool.map(pid, range(3), 1), *executor.map(pid, range(3))}
            print(pids == {each.pid for each in multiprocessing.active_children()})
    """
    assert probe.run(job(body)) == "True\n" and not probe.of("keeper")
    assert {each["pool"] for each in probe.of("worker")} == {"multiprocessing", "executor"}


@every_python
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_an_executor_s_leaking_workers_are_held_to_their_cap(probe, python, method):
    probe.control(max_rss_bytes=70 * MIB)
    body = """
        with ProcessPoolExecutor(2, multiprocessing.get_context(sys.argv[1])) as executor:
            print(list(executor.map(leak, range(12))) == list(range(12)))
    """
    assert probe.run(job(body), method, python=python) == "True\n" and not probe.errors
    assert len(probe.of("retired")) >= 3 and not probe.of("kept")
    assert all(each["rss_bytes"] < 95 * MIB for each in probe.of("retired"))


def test_a_successor_does_not_see_what_the_parent_has_done_since(probe):
    probe.control(max_tasks=1)
    body = """
        with multiprocessing.Pool(1) as pool, guard:
            prices["tea"], os.environ["MODE"] = 99, "later"
            os.chdir("/")
            print(set(pool.map(price, range(4), 1)))
    """
    assert probe.run(job(body)) == "{(2, None, False)}\n" and len(probe.of("retired")) >= 3


@pytest.mark.parametrize(
    "pool",
    [
        "multiprocessing.Pool(1, seed, (), 3)",
        "ProcessPoolExecutor(1, None, seed, max_tasks_per_child=3)",
    ],
)
def test_a_pool_that_recycles_still_does_so_at_its_own_count(probe, pool):
    probe.control(max_tasks=2)
    body = f"""
        with {pool} as pool:
            call = getattr(pool, "apply", None) or (lambda f, a: pool.submit(f, *a).result())
            print([call(roll, [n]) for n in range(5)])
    """
    assert probe.run(job(body)) == "[654, 114, 25, 654, 114]\n" and probe.of("retired")


@pytest.mark.parametrize(
    ("ending", "code"),
    [("os._exit, 7", 7), ("os.abort", -signal.SIGABRT), ("signal.raise_signal, 9", -9)],
)
def test_a_keeper_ends_as_its_worker_does(probe, ending, code):
    probe.control(max_tasks=1)
    body = f"""
        with ProcessPoolExecutor(1) as executor:
            executor.submit(int).result()
            (worker,) = multiprocessing.active_children()
            print(type(executor.submit({ending}).exception()).__name__)
        print(worker.exitcode)
    """
    assert probe.run(job(body)) == f"BrokenProcessPool\n{code}\n"


@pytest.mark.parametrize(("way", "code"), [("terminate", -15), ("kill", -9)])
def test_a_worker_ends_with_its_keeper(probe, way, code):
    probe.control(max_tasks=1)
    body = f"""
        with ProcessPoolExecutor(1) as executor:
            executor.submit(int).result()
            (worker,) = multiprocessing.active_children()
            executor.submit(wait_at, "never")
            wait_at("busy")
            worker.{way}()
        print(worker.exitcode)
    """
    running = probe.start(job(body))
    probe.until(lambda: probe.reached("never") and len(probe.of("worker")) == 2)
    worker = psutil.Process(probe.of("worker")[-1]["from"])
    probe.release("busy")
    assert probe.finish(running) == f"{code}\n"
    probe.until(lambda: not is_running(worker))


def test_each_signal_reaches_a_worker_once(probe):
    probe.control(max_tasks=1)
    body = """
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        with multiprocessing.Pool(1, count_signals) as pool:
            pool.apply(int)
            waiting = pool.apply_async(wait_at, ["task"])
            wait_at("group")
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGUSR1)
            waiting.get()
    """
    running = probe.start(job(body))
    probe.until(lambda: probe.reached("task"))
    os.killpg(running.pid, signal.SIGUSR1)
    probe.until(lambda: (probe.folder / "out").read_text())
    probe.release("group")
    probe.until(lambda: (probe.folder / "out").read_text().count("signal") >= 2)
    probe.release("task")
    assert probe.finish(running) == "signal signal "


def test_what_the_parent_had_not_flushed_is_written_once(probe):
    probe.control(max_tasks=1)
    script = """
        import multiprocessing
        log = open("log.txt", "w")
        log.write("header")
        def task(n): return log.name
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(task, range(4), 1)
        log.close()
    """
    probe.run(script)
    assert (probe.folder / "log.txt").read_text() == "header" and len(probe.of("retired")) >= 3


def test_what_tasks_put_in_a_queue_all_arrives_though_it_is_read_last(probe):
    probe.control(max_tasks=1)
    script = """
        import multiprocessing
        sent = multiprocessing.Queue()
        def task(n): sent.put(bytes([n]) * (1 if n < 3 else 100_000))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(task, range(6), 1)
            print([sent.get()[0] for _ in range(6)])
    """
    assert probe.run(script) == "[0, 1, 2, 3, 4, 5]\n" and len(probe.of("retired")) >= 3


def test_a_worker_carries_on_when_no_process_can_be_started(probe):
    probe.control(max_tasks=2)
    script = """
        import multiprocessing, random
        from _gpumon_probe.pools import resources
        forks = [resources.libc.fork]
        resources.libc.fork = lambda: forks.pop()() if forks else -1
        with multiprocessing.get_context("fork").Pool(1, random.seed, [42]) as pool:
            print(pool.map(eval, ["__import__('random').randrange(1000)"] * 6, 1))
    """
    assert probe.run(script) == ROLLS
    assert [each["why"] for each in probe.of("kept")] == ["no other process could be started"]


def test_a_cap_below_a_new_worker_s_size_replaces_it_once_and_says_so(probe):
    probe.control(max_rss_bytes=1)
    probe.run(job("with multiprocessing.Pool(1) as pool: pool.map(pid, range(200), 1)"))
    assert len(probe.of("retired")) == 1
    assert [(each["why"], each["remedy"]) for each in probe.of("kept")] == [
        ("a new worker would be over the cap too", "none")
    ]


def test_stateless_workers_run_their_initializer_again(probe):
    probe.control(max_tasks=4, stateless_workers=True)
    body = """
        with ProcessPoolExecutor(1, initializer=start_thread) as executor:
            print(list(executor.map(roll, range(6))))
    """
    assert probe.run(job(body)) == f"init init {ROLLS}"


def test_caps_hold_while_the_control_file_is_missing(probe):
    probe.control(max_tasks=1)
    body = """
        with multiprocessing.Pool(1) as pool:
            pool.apply(int)
            os.remove(os.environ["GPUMON_CONTROL"])
            print(len(set(pool.map(pid, range(4), 1))))
    """
    assert probe.run(job(body)) == "4\n"


def run_with_late_cap(probe, pool, meanwhile, task="price", **options):
    body = f"""
        with {pool} as pool:
            list(pool.map(pid, [0]))
            {meanwhile}
            wait_at("cap")
            print(set(pool.map({task}, range(6), chunksize=1)))
    """
    running = probe.start(job(body), **options)
    probe.until(lambda: probe.reached("cap") and len(probe.of("task")) == 2)
    probe.control(retire_all_before=time.monotonic(), max_tasks=3)
    probe.release("cap")
    return probe.finish(running)


@every_python
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_late_cap_holds_for_a_plain_pool_whose_parent_has_moved_on(probe, python, method):
    pool = f"multiprocessing.get_context('{method}').Pool(1)"
    meanwhile = "prices['tea'], os.environ['MODE'] = 99, 'later'"
    assert run_with_late_cap(probe, pool, meanwhile, python=python) == "{(2, None, False)}\n"
    assert not probe.of("kept") and len(probe.of("retired")) >= 2


@pytest.mark.parametrize(
    ("pool", "meanwhile", "words"),
    [
        ("multiprocessing.Pool(1)", "guard.acquire()", "`guard`"),
        ("multiprocessing.Pool(1)", "start_thread()", "threads"),
        ("multiprocessing.Pool(1, int)", "", "no cap"),
        ("ProcessPoolExecutor(1)", "", "no cap"),
    ],
)
def test_a_late_cap_is_declined_where_it_is_not_safe(probe, pool, meanwhile, words):
    assert run_with_late_cap(probe, pool, meanwhile).endswith("{(2, None, False)}\n")
    assert not probe.of("retired")
    assert words in probe.of("kept")[0]["why"] and probe.of("kept")[0]["remedy"] == "cap_from_start"


def test_a_spare_does_not_hold_a_pipe_that_its_parent_opened_later(probe):
    body = """
        with multiprocessing.Pool(1) as pool:
            pool.apply(int)
            cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
            wait_at("request")
            pool.map(pid, range(3), 1)
            cat.communicate(b"closed")
    """
    running = probe.start(job(body))
    probe.until(lambda: probe.reached("request"))
    probe.control(retire_all_before=time.monotonic())
    probe.release("request")
    assert probe.finish(running) == "closed" and len(probe.of("retired")) == 1
