"""Leaks of many kinds, each in a job whose other functions allocate far more and keep none of it.

Each is one step of the job. The line that is to be named ends in ``# here``.
"""

import re
import textwrap

_JOB = """\
import collections, ctypes, io, json, mmap, os, pathlib, sys, threading, time
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
K = 1 << 10
kept, recent, latest = [], collections.deque(maxlen=25), None

def busy(n):
    global latest
    rows = [{{"id": str(i), "n": n + i}} for i in range(300)]
    latest = bytearray(b"b") * ((4 + n % 5) * K * K)
    recent.append(b"q" * (512 * K) + b"%d" % n)
    time.sleep(0.01)
    return len(rows)

{body}

def main():
    gate, n, began = pathlib.Path(__file__).with_suffix(".end"), 0, time.monotonic()
    print("began", flush=True)
    while not gate.exists():
        busy(n)
        step(n)
        n += 1
        time.sleep(max(0, began + 0.05 * n - time.monotonic()))  # at an even pace, if it can

if __name__ == "__main__":
    main()
"""

LEAKS = {
    "bytes": """
        def step(n):
            kept.append(os.urandom(100 * K))  # here
    """,
    "floats": """
        def step(n):
            kept.extend([i * 1.5 for i in range(2500)])  # here
    """,
    "cache": """
        cache = {}
        def step(n):
            cache[n] = {f"{n}/{i}": "v" * 300 + str(i) for i in range(200)}  # here
    """,
    "lru_cache": """
        import functools
        @functools.lru_cache(maxsize=None)
        def render(n):
            return str(n).ljust(100 * K)  # here
        def step(n):
            render(n)
    """,
    "closures": """
        def step(n):
            state = [n] * (12 * K)  # here
            kept.append(lambda: state)
    """,
    "tracebacks": """
        def fail(n):
            batch = bytearray(b"e") * (100 * K)  # here
            raise ValueError(len(batch))
        def step(n):
            try:
                fail(n)
            except ValueError as error:
                kept.append(error)
    """,
    "cycles": """
        import gc
        gc.disable()
        class Node:
            def __init__(self):
                self.me, self.load = self, b"c" * (100 * K) + os.urandom(1)  # here
        def step(n):
            Node()
    """,
    "generators": """
        def reader(n):
            chunk = bytearray(b"g") * (100 * K)  # here
            yield len(chunk)
        def step(n):
            kept.append(each := reader(n))
            next(each)
    """,
    "one bytearray": """
        log = bytearray()
        def step(n):
            log.extend(b"l" * (100 * K))  # here
    """,
    "one string": """
        text = ""
        def step(n):
            global text
            text += "t" * (60 * K)  # here
    """,
    "a stream": """
        stream = io.BytesIO()
        def step(n):
            stream.write(b"s" * (100 * K))  # here
    """,
    "logging": """
        import logging, logging.handlers
        logger = logging.Logger("job")
        logger.addHandler(logging.handlers.BufferingHandler(10**9))
        def step(n):
            for i in range(20):
                logger.warning("row %d: " + "r" * (5 * K), i)  # here
    """,
    "json": """
        text = json.dumps([{"name": "n" * 500, "i": i} for i in range(150)])
        def step(n):
            kept.append(json.loads(text))  # here
    """,
    "a thread": """
        import queue
        tasks = queue.Queue()
        def serve():
            while True:
                kept.append(bytes([tasks.get() % 256]) * (100 * K))  # here
        threading.Thread(target=serve, daemon=True).start()
        def step(n):
            tasks.put(n)
    """,
    "asyncio": """
        import asyncio
        loop = asyncio.new_event_loop()
        async def forgotten():
            body = bytearray(b"a") * (100 * K)  # here
            await loop.create_future()
            return body
        def step(n):
            kept.append(loop.create_task(forgotten()))
            loop.run_until_complete(asyncio.sleep(0))
    """,
    "rare steps": """
        next_s = 0
        def step(n):
            global next_s
            if time.monotonic() > next_s:
                next_s = time.monotonic() + 2
                kept.append(bytearray(b"r") * (5 * K * K))  # here
    """,
    "a reference count": """
        def step(n):
            lost = bytearray(b"i") * (100 * K)  # here
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(lost))
    """,
    "malloc": """
        def step(n):
            address = libc.malloc(100 * K)  # here
            ctypes.memset(address, 1, 100 * K)
    """,
    "mmap": """
        def step(n):
            kept.append(mmap.mmap(-1, 100 * K, flags=mmap.MAP_PRIVATE))  # here
            kept[-1].write(b"m" * (100 * K))
    """,
    "sqlite": """
        import sqlite3
        base = sqlite3.connect(":memory:")
        base.execute("create table rows (load blob)")
        def step(n):
            base.execute("insert into rows values (randomblob(100000))")  # here
    """,
    "numpy": """
        import numpy
        def step(n):
            whole = numpy.ones(12 * K)  # here
            kept.append(whole[:1])
    """,
    "concatenate": """
        import numpy
        history = numpy.ones(1)
        def step(n):
            global history
            history = numpy.concatenate([history, numpy.ones(8 * K)])  # here
    """,
    "tensors": """
        import torch
        torch.set_num_threads(1)
        def step(n):
            kept.append(torch.ones(25 * K))  # here
    """,
    "a graph": """
        import torch
        torch.set_num_threads(1)
        weights, total = torch.ones(25 * K, requires_grad=True), 0
        def step(n):
            global total
            batch = torch.rand(25 * K)  # here
            total = total + (weights * batch).sum()
    """,
}

HELD_OUT = {
    "compiled code": """
        def step(n):
            source = f"def kernel():\\n    return {str(n) * (20 * K)!r}"
            kept.append(compile(source, "<generated>", "exec"))  # here
    """,
    "subclasses": """
        class Plugin:
            def __init_subclass__(cls):
                kept.append(cls)
        def step(n):
            for i in range(50):
                type(f"Plugin{n}_{i}", (Plugin,), {})  # here
    """,
    "an XML tree": """
        from xml.etree import ElementTree
        root, text = ElementTree.Element("log"), "<a>" + "<b c='1'>text</b>" * 300 + "</a>"
        def step(n):
            root.append(ElementTree.fromstring(text))  # here
    """,
    "compressors": """
        import zlib
        def step(n):
            kept.append(zlib.compressobj())  # here
            kept[-1].compress(os.urandom(40 * K))
    """,
    "a pickler's memo": """
        import pickle
        pickler = pickle.Pickler(open(os.devnull, "wb"))
        def step(n):
            row = [os.urandom(K) for _ in range(100)]  # here
            pickler.dump(row)
    """,
    "strdup": """
        text = b"d" * (100 * K)
        def step(n):
            libc.strdup(text)  # here
    """,
    "one integer": """
        total = 1
        def step(n):
            global total
            total = (total << 400 * K) + n  # here
    """,
    "warnings": """
        import warnings
        warnings.showwarning = lambda *_: None
        def step(n):
            for i in range(50):
                warnings.warn(f"row {n}.{i} is odd".ljust(2 * K))  # here
    """,
    "futures": """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(4)
        def load(n):
            return str(n).rjust(100 * K)  # here
        def step(n):
            kept.append(pool.submit(load, n))
    """,
    "a backlog": """
        backlog = collections.deque()
        def step(n):
            backlog.extend(os.urandom(25 * K) for _ in range(8))  # here
            for _ in range(4):
                backlog.popleft()
    """,
    "OpenSSL": """
        import hashlib
        def step(n):
            kept.extend(hashlib.sha3_512() for _ in range(200))  # here
    """,
    "blocked threads": """
        never = threading.Event()
        def serve():
            buffer = bytearray(b"t") * (K * K)  # here
            never.wait(len(buffer))
        def step(n):
            if n % 10 == 0:
                threading.Thread(target=serve, daemon=True).start()
    """,
}
"""These were written once the inspector was finished."""


def plant(folder, kind, before=""):
    """The job's file, and the line to be named. It ends when a ``.end`` file appears beside it."""
    path = folder / (re.sub(r"\W", "_", kind) + "_job.py")
    path.write_text(
        _JOB.format(body=textwrap.dedent(before) + textwrap.dedent((LEAKS | HELD_OUT)[kind]))
    )
    lines = path.read_text().splitlines()
    return path, next(n for n, line in enumerate(lines, 1) if line.endswith("# here"))
