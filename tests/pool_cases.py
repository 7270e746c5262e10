"""Tasks that leave something for later tasks, and what gpumon must do about each.

A case is the top of a script, which defines ``task`` and perhaps ``init``.
"""

BIG = 'bytearray(b"1") * (2 << 20)'

# The worker is replaced, and each result is what it would have been.
REPLACED = {
    "seeded initializer": """
        import random
        def init(): random.seed(42)
        def task(n): return random.randrange(1000), random.gauss(0, 1)
    """,
    "seeded by the first task": """
        def task(n):
            from random import random, seed
            n or seed(1)
            return random()
    """,
    "C's generator": """
        import ctypes
        def task(n): return ctypes.CDLL(None).rand()
    """,
    "own generator": """
        import random
        dice = random.Random(3)
        def task(n): return dice.random()
    """,
    "counters": """
        import collections, itertools
        count, ids, seen = 0, itertools.count(5), collections.Counter()
        def task(n):
            global count
            count += 1
            seen[n % 2] += 1
            return count, next(ids), sorted(seen.items())
    """,
    "closure, default and attributes": """
        def make():
            total = 0
            def add(n):
                nonlocal total
                total += n
                return total
            return add
        add = make()
        class Tally:
            made = 0
            def __init__(self): self.rows = {"n": 0}
        tally = Tally()
        def task(n, before=[]):
            before.append(n)
            Tally.made += 1
            tally.rows["n"] += 2
            task.calls = getattr(task, "calls", 0) + 1
            return add(n), before[:], Tally.made, dict(tally.rows), task.calls
    """,
    "a global that is reached through its module": """
        count = 0
        def task(n):
            sys.modules[__name__].count += 1
            return sys.modules[__name__].count
    """,
    "two names for one list": """
        first = second = []
        table = None
        def task(n):
            global table
            table = table or {"made": n}
            first.append(n)
            return len(second), table
    """,
    "an attribute of the process": """
        import multiprocessing
        def task(n):
            own = multiprocessing.current_process()
            own.done = getattr(own, "done", 0) + 1
            return own.done
    """,
    "shared memory": """
        import multiprocessing
        def init():
            global cells, total
            cells, total = multiprocessing.RawArray("i", 1 << 19), multiprocessing.Value("i")
        def task(n):
            cells[n] = total.value = total.value + 1
            return cells[:6]
    """,
    "a variable in a library": """
        import json
        def task(n):
            sys.calls = getattr(sys, "calls", 0) + 1
            if not n:
                json.JSONEncoder.item_separator = ";"
            return sys.calls, json.JSONEncoder().encode([1, 2])
    """,
    "environment, folder and settings": """
        import decimal, signal
        def task(n):
            if not n:
                os.environ["TZ"] = "JST-9"
                time.tzset()
                os.chdir("/"), os.umask(0o11), sys.path.append("/nowhere")
                signal.signal(signal.SIGUSR1, signal.SIG_IGN)
                decimal.getcontext().prec = 3
            return (
                os.environ["TZ"], time.tzname, os.getcwd(), os.umask(0o11), sys.path[-1],
                signal.getsignal(signal.SIGUSR1), decimal.Decimal(1) / 3,
            )
    """,
    "an initializer that prints, and a finalizer": """
        import multiprocessing.util
        def init():
            print("starting")
            multiprocessing.util.Finalize(None, print, ["ending"], exitpriority=0)
        def task(n): print("task", n)
    """,
    "a file that the initializer opened": """
        import multiprocessing.util
        def init():
            global log
            log = open("log.txt", "w")
            log.write("header ")
            multiprocessing.util.Finalize(None, show, exitpriority=0)
        def show():
            log.close()
            print(open("log.txt").read())
        def task(n): log.write(f"{n} ")
    """,
    "who it is": """
        import multiprocessing
        def init():
            global parent
            parent = os.getppid()
            os.register_at_fork(after_in_child=lambda: print("forked"))
        def task(n):
            own, pools = multiprocessing.current_process(), multiprocessing.parent_process()
            return own.name, own.daemon, os.getppid() == parent, pools.name
    """,
    "a warning that is shown once": """
        import warnings
        warnings.showwarning = lambda message, *more: print(message)
        def task(n): warnings.warn("once")
    """,
    "ordinary globals": """
        import ctypes, dataclasses, enum, functools, logging, pathlib, re, struct, threading, typing
        log, word, here = logging.getLogger("job"), re.compile("a+"), pathlib.Path("/tmp")
        guard, libc, packer = threading.Lock(), ctypes.CDLL(None), struct.Struct("i")
        class Colour(enum.Enum): RED = 1
        class Pair(typing.NamedTuple):
            a: int
        @dataclasses.dataclass
        class Point:
            x: int = 0
            tags: list = dataclasses.field(default_factory=list)
            @property
            def double(self): return 2 * self.x
        origin, steps = Point(), {"inc": lambda n: n + 1, "abs": functools.partial(libc.abs)}
        def task(n):
            log.debug("task")
            with guard:
                found = word.match("aa")[0], str(here / "a"), Colour(1).name, Pair(n).a
                return found, origin.double, steps["inc"](n), steps["abs"](-n), packer.pack(n)
    """,
    "a memo": f"""
        import functools
        @functools.lru_cache(None)
        def table(n): return {BIG}
        def task(n): return len(table(n))
    """,
    "a memo of immutable values": """
        import functools
        @functools.lru_cache(4)
        def row(n): return n, (b"1" * n, str(n))
        def task(n): return row(n)
    """,
    "a memo's hoard that is only looked at": f"""
        import functools
        @functools.lru_cache(4)
        def table(n): return {BIG}
        def task(n):
            own = table(n)
            return own[n], len(own), table(n).count(b"1"), own == table(0)
    """,
    "a memo that the initializer filled": """
        import functools
        @functools.cache
        def model(name): return {"weights": [1, 2]}
        def init(): model("a")
        def task(n): return model("a")
    """,
    "a library's lazy attribute": """
        import concurrent.futures
        def task(n):
            with concurrent.futures.ThreadPoolExecutor(2) as threads:
                return list(threads.map(abs, [n, -n]))
    """,
}

# Each is the whole of a task that leaks, with what it needs before it.
HOARDS = {
    "append": ("hoard = []", "hoard.append(BIG)"),
    "+=": ("hoard = []", "global hoard; hoard += [BIG for _ in range(1)]"),
    "bytes": ("hoard = b''", "global hoard; hoard = hoard + bytes(BIG)"),
    "item": ("hoard = {}", "hoard[n] = BIG"),
    "next item": ("hoard = {}", "hoard[len(hoard)] = BIG"),
    "slot": ("hoard = [None] * 9", "hoard[n] = BIG"),
    "grouped": (
        "import collections; hoard = collections.defaultdict(list)",
        "hoard[n].append(BIG)",
    ),
    "setdefault": ("hoard = {}", "hoard.setdefault(n % 2, []).append(BIG)"),
    "keyed": ("state = {'hoard': [], 'n': 1}", "state['hoard'].append(BIG); n *= state['n']"),
    "touched": ("hoard = []", "hoard.append(BIG); hoard[-1][0] = 1"),
    "last": ("", "global last; last = BIG"),
    "lazy": (
        "hoard = None",
        "global hoard\n    if hoard is None: hoard = []\n    hoard.append(BIG)",
    ),
    "globals": ("", "globals().setdefault('hoard', []).append(BIG)"),
    "in a library": ("", "own = sys.__dict__.setdefault('hoard', []); own.append(BIG)"),
    "hasattr": ("", "if not hasattr(sys, 'hoard'): sys.hoard = []\n    sys.hoard.append(BIG)"),
    "class": ("class Cache: hoard = []", "Cache.hoard += [BIG]"),
    "default": ("def keep(x, hoard=[]): hoard.append(x)", "keep(BIG)"),
    "instance": (
        "class Cache:\n    def __init__(self): self.hoard = []\n"
        "    def keep(self, x): self.hoard.append(x)\ncache = Cache()",
        "cache.keep(BIG)",
    ),
}
REPLACED |= {
    f"hoard: {name}": f"{before}\ndef task(n):\n    {body}\n    return n\n".replace("BIG", BIG)
    for name, (before, body) in HOARDS.items()
}

# The worker stays, and the reason has these words.
KEPT = {
    "a hoard that is counted": (
        "`hoard`",
        f"""
        hoard = []
        def task(n):
            hoard.append({BIG})
            return len(hoard)
        """,
    ),
    "a hoard that only the last task reads": (
        "`hoard`",
        f"""
        hoard = {{}}
        def total(): return sum(map(len, hoard.values()))
        def task(n):
            hoard[n] = {BIG}
            return total() if n == 5 else 0
        """,
    ),
    "a hoard under another name": (
        "`count`",
        f"""
        hoard = []
        count = hoard.__len__
        def task(n):
            hoard.append({BIG})
            return count()
        """,
    ),
    "a hoard in an object that is returned": (
        "`cache.hoard`",
        f"""
        import pickle, types
        cache = types.SimpleNamespace(hoard=[])
        def task(n):
            cache.hoard.append({BIG})
            return len(pickle.dumps(cache)) >> 20
        """,
    ),
    "a hoard whose name is computed": (
        "`hoard`",
        f"""
        hoard = []
        def task(n):
            hoard.append({BIG})
            return len(globals()["draoh"[::-1]])
        """,
    ),
    "a part that two variables share": (
        "`rows`",
        """
        rows = [[]]
        views = [rows[0]]
        def task(n):
            rows.append(n)
            n < 3 or rows[0].append(n)
            return views[0][:]
        """,
    ),
    "a generator": (
        "`numbers`",
        """
        numbers = (n * n for n in range(99))
        def task(n): return next(numbers)
        """,
    ),
    "a file that is read": (
        "`lines`",
        """
        def init():
            global lines
            lines = open(__file__)
        def task(n): return lines.readline()
        """,
    ),
    "a database": (
        "`db`",
        """
        import sqlite3
        def init():
            global db
            db = sqlite3.connect(":memory:")
            db.execute("create table t(n)")
        def task(n): return db.execute("insert into t values (1)").lastrowid
        """,
    ),
    "a singleton": (
        "`notes`",
        """
        import functools
        @functools.cache
        def notes(): return []
        def task(n): return notes().append(n), len(notes())
        """,
    ),
    "log records that are held back": (
        "log handler",
        """
        import logging.handlers
        def init():
            target = logging.StreamHandler(sys.stdout)
            logging.root.addHandler(logging.handlers.MemoryHandler(7, target=target))
        def task(n):
            logging.warning("task %d", n)
            n < 5 or logging.root.handlers[0].flush()
        """,
    ),
    "a memo of a library's function": (
        "`db`",
        """
        import functools, sqlite3
        db = functools.cache(sqlite3.connect)
        def task(n):
            db(":memory:").execute("create table if not exists t(n)")
            return db(":memory:").execute("insert into t values (1)").lastrowid
        """,
    ),
    "a singleton that the initializer made": (
        "`notes`",
        """
        import functools
        @functools.cache
        def notes(): return []
        def init(): notes()
        def task(n): return notes().append(n), len(notes())
        """,
    ),
    "a memo of chance": (
        "`draw`",
        """
        import functools, random
        def init(): random.seed(1)
        @functools.cache
        def draw(key): return random.random()
        def task(n): return draw(n % 2)
        """,
    ),
    "a set whose order shows its past": (
        "`seen`",
        """
        seen = set()
        def task(n):
            seen.update(range(9 * n, 99))
            for each in range(9 * n + 2, 99):
                seen.discard(each)
            return list(seen)
        """,
    ),
    "a hoard whose last item may be old": (
        "`hoard`",
        f"""
        hoard = []
        def task(n):
            if not n:
                hoard.append({BIG})
            return len(hoard[-1])
        """,
    ),
    "a lock that a task took": (
        "`guard`",
        """
        import threading
        guard = threading.Lock()
        def task(n): return guard.acquire(False)
        """,
    ),
    "logging that a task set up": (
        "logging",
        """
        import logging
        def task(n):
            n or logging.basicConfig(stream=sys.stdout, level="INFO")
            logging.getLogger().info("task %d", n)
        """,
    ),
    "a module that prints": (
        "line 1 of loud.py",
        """
        def task(n):
            import loud
            return n
        """,
    ),
    "an initializer's thread": (
        "started a thread",
        """
        import concurrent.futures
        def init():
            global helper
            helper = concurrent.futures.ThreadPoolExecutor(1)
            helper.submit(int).result()
        def task(n): return helper.submit(abs, n).result()
        """,
    ),
    "state that is filed by PID": (
        "notes its PID",
        """
        ready = {}
        def init(): ready[os.getpid()] = True
        def task(n): return ready[os.getpid()]
        """,
    ),
    "a task's thread": (
        "thread `beat`",
        """
        import threading
        def task(n):
            n or threading.Thread(target=time.sleep, args=[99], name="beat", daemon=True).start()
            return threading.active_count()
        """,
    ),
}

# Each is what a memo returns, and how a task alters that.
ALTERED = {
    "method": ("set()", "memo(1).add(n)"),
    "in place": ("[]", "own = memo(1); own += [n]"),
    "item": ("{}", "memo(1)[n] = n"),
    "inner": ("([],)", "memo(1)[0].append(n)"),
    "passed on": ("[]", "list.append(memo(1), n)"),
    "renamed": ("[]", "other = memo; other(1).append(n)"),
    "second argument": ("[]", "(lambda a, b: b.append(n))(len, memo(1))"),
    "mapped": ("[]", "max(map(memo, [1])).append(n)"),
}
KEPT |= {
    f"a memo's hoard that is altered: {name}": (
        "`memo`",
        f"import functools\n@functools.lru_cache({[None, 4][len(name) % 2]})\n"
        f"def memo(key): return {value}\ndef task(n):\n    {body}\n    return str(memo(1))\n",
    )
    for name, (value, body) in ALTERED.items()
}
