"""The configs that won a gpumon run. This file needs only the standard library.

    import winners

    winners.apply()                  # this process's Triton kernels now use them
    winners.config("matmul", n=512)  # or look one up

`gpumon export RUN -o winners.py` writes it.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import hashlib
import inspect
import math
import os
import re
import sys
import textwrap
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

Json = dict[str, Any]
Launcher = Callable[..., Any]
Tell = Callable[[str, "str | None"], None]
"""Is given a kernel's name, and None if its winner was used, or else what the user must know."""

WINNERS: list[Json] = []

OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
INTERPRETER = "Triton's interpreter"
_DOES_NOT_FIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
_MAX_LAUNCHERS = 4096
_WITHOUT = "a launch goes without its winner, since"


def config(kernel: str, /, **shape: Any) -> Json:
    """The winning config of the nearest tuned shape. Raises KeyError if there is none.

    Sizes are compared by their ratio. Dtypes, flags and other values must be equal.
    """
    return look_up(WINNERS, kernel, shape)


@functools.cache  # so that a second call does nothing
def apply() -> None:
    """From now on, each Triton kernel that has winners is launched with the nearest.

    A winner of another GPU model or of a changed kernel is left out, and stderr says so.
    """
    Applier(WINNERS, _warn).install()


@functools.cache
def _warn(kernel: str, problem: str | None) -> None:
    if problem and sys.stderr:
        print(f"gpumon winners: {kernel}: {problem}", file=sys.stderr)


def look_up(winners: list[Json], kernel: str, shape: Json) -> Json:
    own = [each for each in winners if kernel in (each["kernel"], *each["launches"])]
    if not own:
        known = ", ".join(sorted({each["kernel"] for each in winners})) or "none"
        raise KeyError(f"{kernel} has no winner. Those that have one: {known}")
    device, asked = device_name(), {name: plain(value) for name, value in shape.items()}
    own = [each for each in own if each["device_name"] == device] or own

    def distance(winner: Json) -> float:
        tuned = winner["shape"]
        if list(tuned) == ["key"] and "key" not in asked:  # Triton's log does not name the sizes
            tuned = dict(zip(asked, tuned["key"] if isinstance(tuned["key"], list) else []))
        return sum(_distance(tuned.get(name, ...), value) for name, value in asked.items())

    winner = min(own, key=distance)
    if distance(winner) == math.inf:
        raise KeyError(f"{kernel} has no winner for {asked}. One is for {winner['shape']}")
    models = {each["device_name"] for each in own} - {None}
    if winner["device_name"] not in (None, device) and (device or len(models) > 1):
        _warn(kernel, f"this winner is for {winner['device_name']}, and may not suit this GPU.")
    return _revived(winner["config"], winner["as_python"])


def interpreted_class(interpreter: Any) -> Any:
    """In Triton 3.4 its launches pass by the methods that every other kernel's go through. They
    are led there."""
    kind, base = interpreter.InterpretedFunction, sys.modules["triton"].KernelInterface
    launcher = kind.__getitem__

    def attribute(self: Any, name: str) -> Any:
        value = object.__getattribute__(self, name)
        is_shadowed = name == "run" and value.__module__ == kind.__module__
        return kind.run.__get__(self) if is_shadowed else value

    if not hasattr(kind, "run"):
        kind.run = lambda self, *args, grid, **kwargs: launcher(self, grid)(*args, **kwargs)
        kind.__getitem__ = lambda self, grid: base.__getitem__(self, grid)
        kind.__getattribute__ = attribute
    return kind


def plain(value: Any) -> Any:
    """As a run stores it: a number, text, or a list of them."""
    if value is None or type(value) in (bool, str):
        return value
    if type(value) in (int, float):
        return value if abs(value) < 2**63 else str(value)  # NaN and infinity too
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if type(value).__name__ == "constexpr":
        return plain(value.value)
    if isinstance(sizes := getattr(value, "shape", None), (list, tuple)) and hasattr(value, "item"):
        return list(sizes) if sizes or hasattr(value, "data_ptr") else plain(value.item())
    return re.sub(r" at 0x\w+", "", str(getattr(value, "__name__", value)))[:200]


def _revived(values: Json, python: Json) -> Json:
    """With its tuples, and with the dtypes of the libraries that are loaded, instead of text."""
    values = copy.deepcopy(values)
    for name in values.keys() & python.keys():
        module, _, dtype = (python[name] or "").rpartition(".")
        with contextlib.suppress(AttributeError, KeyError, SyntaxError, ValueError):
            if module in ("triton.language", "torch"):
                values[name] = getattr(sys.modules[module], dtype)
            else:
                values[name] = ast.literal_eval(python[name])
    return values


def _distance(tuned: Any, asked: Any) -> float:
    """The logarithm of the ratio of two sizes, or infinity for what cannot stand in."""
    tuned, asked = _comparable(tuned), _comparable(asked)
    if isinstance(tuned, list) and isinstance(asked, list):
        return sum(map(_distance, tuned, asked)) if len(tuned) == len(asked) else math.inf
    if tuned == asked or not {type(tuned), type(asked)} <= {int, float}:
        return 0.0 if tuned == asked else math.inf
    if tuned * asked <= 0:  # they have no ratio
        return 100 + math.log1p(abs(tuned - asked))
    return abs(math.log(tuned / asked))


def _comparable(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\d+(x\d+)+|\((\d+,? ?)+\)", value):
        return [int(size) for size in re.findall(r"\d+", value)]
    return value.removeprefix("torch.") if isinstance(value, str) else value


def layers(kernel: Any) -> list[Any]:
    """A kernel's decorators, from the outermost to ``@triton.jit``."""
    found = [kernel]
    while hasattr(inner := getattr(found[-1], "fn", None), "run"):
        found.append(inner)
    return found


def device_name(jit: Any = None) -> str | None:
    if type(jit).__name__ == "InterpretedFunction":
        return INTERPRETER
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    return _model(cuda.current_device()) if cuda and cuda.is_initialized() else None


@functools.cache
def _model(ordinal: int) -> str:
    return str(sys.modules["torch"].cuda.get_device_name(ordinal))


def code_digest(jit: Any) -> str:
    """Of a kernel and of the helpers and constants that it names. Comments do not count."""
    lines = (line.partition("#")[0].rstrip() for line in "\n".join(_code(jit, set())).split("\n"))
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:16]


def _code(jit: Any, seen: set[int]) -> Iterator[str]:
    seen.add(id(jit))
    source = getattr(jit, "src", None) or textwrap.dedent(inspect.getsource(jit.fn))
    yield (source := re.sub(r"(?ms)\A.*?^(?=def\s)", "", source, count=1))  # without decorators
    used = inspect.getclosurevars(jit.fn)
    scope, read = {**jit.fn.__globals__, **used.nonlocals}, {*used.globals, *used.nonlocals}
    read -= {*jit.fn.__code__.co_varnames}  # a script's own `n` is not the kernel's
    names = re.findall(r"[^\W\d][\w.]*", re.sub("#.*", "", source))
    for first, *rest in (each.split(".") for each in sorted(set(names))):
        value = scope.get(first)
        for name in rest:
            value = vars(value).get(name) if inspect.ismodule(value) else value
        if first in read and type(value).__name__ in ("constexpr", "bool", "int", "float", "str"):
            yield f"{first} = {plain(value)!r}"
        elif type(value).__module__.startswith("triton.") and hasattr(value, "run"):
            helper = layers(value)[-1]
            if id(helper) not in seen and not helper.fn.__module__.startswith("triton."):
                yield from _code(helper, seen)


def arguments_of(jit: Any, given: Json) -> Json:
    """A launch's arguments as a run stores them, with its tensors' ``dtype``."""
    values = (given[name] for name in jit.arg_names if name in given)
    dtypes = [str(each.dtype).rpartition(".")[2] for each in values if hasattr(each, "dtype")]
    dtype = {"dtype": dtypes[0] if len(set(dtypes)) == 1 else ",".join(dtypes)} if dtypes else {}
    return {**dtype, **{name: plain(value) for name, value in given.items()}}


def grid_of(grid: Any, given: Json) -> list[int]:
    return [*map(int, grid(given) if callable(grid) else grid), 1, 1][:3]


class _Unusable(Exception):
    """Says why a kernel's winners do not serve a launch."""


class _KernelLaunch:
    """One launch of an autotuner, or of a kernel that has none."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: Json) -> None:
        self.kernel, self.args, self.kwargs = kernel, args, kwargs
        self.jit, self.is_tuner = layers(kernel)[-1], hasattr(kernel, "configs")
        self.name: str = self.jit.fn.__name__
        self.given = {**dict(zip(self.jit.arg_names, args)), **kwargs}
        self.grid, _ = self.given.pop("grid", None), self.given.pop("warmup", None)
        self.keys = key_names(kernel)

    def choose(self, winners: list[Json], within: float) -> tuple[Any, Json]:
        """What to launch with, and the winner that it comes from."""
        device, code = device_name(self.jit), code_digest(self.jit)
        if not (here := [each for each in winners if each["device_name"] in (None, device)]):
            raise _Unusable(f"it was tuned on {winners[0]['device_name']}, not on {device}")
        if not (same := [each for each in here if each.get("code") in (None, code)]):
            raise _Unusable("the kernel has changed since it was tuned")
        why = "no tuned shape is near enough, or has these dtypes and flags"
        logged = [plain(self.given[name]) for name in self.keys if name in self.given]
        logged += [str(each.dtype) for each in self.given.values() if hasattr(each, "dtype")]
        asked = {"key": logged, **arguments_of(self.jit, self._with({}))}
        ranked = sorted((*self._distances(each, asked), n) for n, each in enumerate(same))
        for distance, winner in ((d, same[n]) for far, d, n in ranked if far < math.log(within)):
            fit = self._as_config if self.is_tuner else self._as_arguments
            if (choice := fit(winner, is_exact=not distance)) is not None:
                return choice, winner
            why = "its values were checked only on another shape or grid"
            why += ", or are pruned" * self.is_tuner
        raise _Unusable(why)

    def _distances(self, winner: Json, asked: Json) -> tuple[float, float]:
        """By what a tuner would choose by, and by all that the winner was checked on."""
        tuned: Json = winner["arguments" if "arguments" in winner else "shape"]
        names = tuned.keys() - {"grid"}
        if "arguments" in winner and self.is_tuner:
            names = {n for n in names & asked.keys() if not isinstance(asked[n], float)}
            names = names - {*OPTIONS, *winner["config"]} | (tuned.keys() & {*self.keys})
        elif "arguments" in winner:
            names = {n for n, v in {**tuned, **asked}.items() if not isinstance(v, float)}
            names -= {"key", *OPTIONS, *winner["config"], *self._heuristics()}
        gaps = {name: _distance(tuned.get(name), asked.get(name)) for name in names}
        if self.is_tuner and "code" in winner:
            names &= {*self.keys, "dtype"}
        return sum(gaps[name] for name in names), sum(gaps.values())

    def _values(self, winner: Json, tuned_names: set[str]) -> Json:
        values = {n: v for n, v in winner.get("arguments", {}).items() if n in tuned_names}
        values.update(winner["config"])
        unknown = values.keys() - {*self.jit.arg_names, *OPTIONS, *tuned_names}
        if unknown and "code" not in winner:
            raise _Unusable(f"the kernel has no parameter {min(unknown)}")
        return _revived(values, winner["as_python"])

    def _as_config(self, winner: Json, is_exact: bool) -> Any:
        """The tuner's most similar config, with its pre_hook, and then the winner's values."""
        tuner, offered = self.kernel, self.kernel.configs
        if len(offered) > 1:  # a model of speed has no say against a measurement
            pruner, named = copy.copy(tuner), dict(zip(tuner.arg_names, self.args))
            vars(pruner).update(configs=list(offered), nargs=named, perf_model=None)
            offered = pruner.prune_configs(self.kwargs)
        values = self._values(winner, {name for each in offered for name in each.kwargs})

        def differences(own: Any) -> tuple[int, int, bool]:
            names = _changes({**self.given, **own.all_kwargs()}, values).keys()
            has_other_hook = plain(own.pre_hook) != winner.get("pre_hook")
            return len(names - {*OPTIONS}), len(names), has_other_hook

        nearest = min(offered, key=differences)
        if differences(min(tuner.configs, key=differences))[1] == 0 < differences(nearest)[1]:
            return None  # it was pruned, perhaps because it would be wrong
        changes = _changes({**self.given, **nearest.all_kwargs()}, values)
        # The program may size its grid and buffers by what it passes, unlike a spec.
        is_passed = "arguments" in winner and (changes.keys() - {*OPTIONS}) & self.given.keys()
        if differences(nearest)[0] and (is_passed or not is_exact):
            return None
        chosen = copy.copy(nearest)
        chosen.kwargs = dict(nearest.kwargs)
        for name, value in changes.items():
            own = (each.kwargs for each in tuner.configs if name in each.kwargs)
            same = [each[name] for each in own if not _changes(each, {name: value})]
            where = vars(chosen) if name in OPTIONS else chosen.kwargs
            where[name] = same[0] if same else _usable(winner, name, value)
        return chosen

    def _as_arguments(self, winner: Json, is_exact: bool) -> Json | None:
        """A block size that suits one launch can leave part of another's output unwritten."""
        values = _changes(self._with({}), self._values(winner, set()))
        if values.keys() <= {*OPTIONS}:
            return values
        grid = winner.get("grid")
        fits = grid == grid_of(self.grid, self._with(values)) if grid else callable(self.grid)
        return {n: _usable(winner, n, v) for n, v in values.items()} if is_exact and fits else None

    def _heuristics(self) -> Json:
        decorators = [] if self.is_tuner else layers(self.kernel)[:-1]
        return {name: rule for each in decorators for name, rule in each.values.items()}

    def _with(self, values: Json) -> Json:
        """All of the arguments, after the heuristics."""
        given = {**self.given, **values}
        for name, heuristic in self._heuristics().items():
            given[name] = values[name] if name in values else heuristic(given)
        return given

    def launcher(self, run: Launcher, choice: Any) -> Launcher:
        """What takes the place of ``run``. It is called often, so the work is done here."""
        values = choice.all_kwargs() if self.is_tuner else choice
        places = self.jit.arg_names[: len(self.args)]
        placed = {n: values[name] for n, name in enumerate(places) if name in values}
        named = {name: value for name, value in values.items() if name not in places}
        own: Json = {}
        if self.is_tuner:
            added = choice.kwargs.keys() - self.kernel.configs[0].kwargs.keys()
            choice.kwargs = {n: v for n, v in choice.kwargs.items() if n in named}
            own = {
                "configs": [choice],
                "cache": {},
                "fn": without_heuristics(self.kernel.fn, added),
            }

        def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            args = (*map(placed.get, range(len(args)), args),) if placed else args
            if not own:
                return run(without_heuristics(kernel, values), *args, **{**kwargs, **named})
            for name in kwargs.keys() & named.keys():
                del kwargs[name]
            # An autotuner with one config times nothing. It is a copy, for other threads' sake.
            single, state = object.__new__(type(kernel)), vars(kernel)
            single.__dict__ = {**state, **own}
            try:
                return run(single, *args, **kwargs)
            finally:
                state.update(vars(single), **{name: state[name] for name in own})

        return launch


def key_names(kernel: Any) -> list[str]:
    places = getattr(kernel, "key_idx", ())  # Triton 3.1
    return getattr(kernel, "keys", None) or [kernel.arg_names[n] for n in places]


def _key(kernel: Any, args: tuple[Any, ...], kwargs: Json, is_whole: bool) -> tuple[Any, ...]:
    """Launches with equal keys get one config. Unless it ``is_whole``, it is the tuner's own."""
    values, names = (*args, *kwargs.values()), key_names(kernel)
    key = [len(args), *(getattr(each, "dtype", None) for each in values)]
    key += map(dict(zip(kernel.arg_names, args), **kwargs).get, names) if names else ()
    if not is_whole:
        return tuple(key)
    for each in values:
        if type(each) in (int, bool, str):
            key.append(each)
        elif type(each) is not float:
            sizes = getattr(each, "shape", None) or getattr(each, "__name__", None)
            key.append(sizes if isinstance(sizes, (tuple, str)) else str(plain(each)))
    return (*key, *kwargs)


def _offers_all(kernel: Any, winners: list[Json]) -> bool:
    """Whether it has a tuner, with configs that have each winner's values but for options."""
    offered = [each.all_kwargs() for each in getattr(kernel, "configs", ())]
    return all(any(_changes(o, w["config"]).keys() <= {*OPTIONS} for o in offered) for w in winners)


def _changes(own: Json, values: Json) -> Json:
    """Those of a winner's values that the program's own are not. A run may have only their text."""
    differing = {n: v for n, v in values.items() if _distance(plain(own.get(n)), plain(v))}
    return {n: v for n, v in differing.items() if str(own.get(n)) != v}


def _usable(winner: Json, name: str, value: Any) -> Any:
    if name in winner["as_python"] and value == winner["config"].get(name):
        raise _Unusable(f"its {name} is {value}, which the program does not offer")
    return value


def without_heuristics(kernel: Any, names: Container[str]) -> Any:
    """Those that would undo a choice of these parameters."""
    if not (names and hasattr(kernel, "values")):
        return kernel
    layer = copy.copy(kernel)
    layer.values = {name: rule for name, rule in kernel.values.items() if name not in names}
    layer.fn = without_heuristics(kernel.fn, names)
    return layer


class _Launchers(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A kernel that is pickled goes without them."""
        return dict, ()


class Applier:
    """Launches kernels with their winners, for shapes that differ by a factor under ``within``."""

    def __init__(self, winners: list[Json], tell: Tell, within: float = math.inf) -> None:
        self._tell, self._within, self._thread = tell, within, threading.local()
        self._attribute = f"_launchers_{id(self)}"
        self._winners: dict[str, list[Json]] = {}
        for winner in winners:
            for name, launch in winner["launches"].items():
                self._winners.setdefault(name, []).append({**winner, **launch})

    def install(self) -> None:
        """On every class of kernel and of decorator, even one that is defined later."""
        import triton

        def init_subclass(kind: Any, /, **options: Any) -> None:
            original(kind, **options)
            self._wrap(kind)

        self._runtime, base = triton.runtime, triton.KernelInterface
        original = base.__init_subclass__.__func__
        base.__init_subclass__ = classmethod(init_subclass)
        self._wrap(base)
        if os.environ.get("TRITON_INTERPRET"):
            import triton.runtime.interpreter as interpreter

            if not issubclass(kind := interpreted_class(interpreter), base):
                self._wrap(kind)

    def _wrap(self, kind: Any) -> None:
        def wrapper(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            jit = layers(kernel)[-1]
            name = getattr(getattr(jit, "fn", None), "__name__", None)
            inside = getattr(self._thread, "inside", None)
            if jit is inside or name not in self._winners or not self._takes(kernel, kwargs):
                return run(kernel, *args, **kwargs)
            self._thread.inside = jit
            try:
                return self._run(run, kernel, jit, args, kwargs)
            finally:
                self._thread.inside = inside

        run: Any = vars(kind).get("run")
        if run:
            kind.run = functools.wraps(run)(wrapper)
        for each in kind.__subclasses__():
            self._wrap(each)

    def _takes(self, kernel: Any, kwargs: Json) -> bool:
        """A launch is taken at its autotuner, or else at its outermost decorator."""
        return not kwargs.get("warmup") and (
            isinstance(kernel, self._runtime.Autotuner)
            or all(isinstance(each, self._runtime.Heuristics) for each in layers(kernel)[:-1])
        )

    def _run(
        self, run: Launcher, kernel: Any, jit: Any, args: tuple[Any, ...], kwargs: Json
    ) -> Any:
        launchers, name = vars(kernel).setdefault(self._attribute, _Launchers()), jit.fn.__name__
        if (is_whole := launchers.get("is_whole")) is None:
            is_whole = launchers["is_whole"] = not _offers_all(kernel, self._winners[name])
        key = device_name(jit), _key(kernel, args, kwargs, is_whole)
        if is_new := (launcher := launchers.get(key)) is None:
            if len(launchers) >= _MAX_LAUNCHERS:
                launchers.clear()
            launch = _KernelLaunch(kernel, args, kwargs)
            first_key = launchers.setdefault(_key(kernel, args, kwargs, False), key)
            choice = self._choose(launch, is_first=first_key is key)
            launcher = launchers[key] = run if choice is None else launch.launcher(run, choice)
        try:
            result = launcher(kernel, *args, **kwargs)
        except Exception as error:
            if launcher is run or type(error).__name__ not in _DOES_NOT_FIT:
                raise
            launchers[key] = run
            self._tell(name, f"{_WITHOUT} it raised {type(error).__name__}.")
            return run(kernel, *args, **kwargs)
        if is_new and launcher is not run:
            self._tell(name, None)
        return result

    def _choose(self, launch: _KernelLaunch, is_first: bool) -> Any:
        try:
            choice, winner = launch.choose(self._winners[launch.name], self._within)
        except Exception as error:  # the program goes on as it would have
            why = error if isinstance(error, _Unusable) else repr(error)
            return self._tell(launch.name, f"{_WITHOUT} {why}.")
        if is_first and len(getattr(launch.kernel, "configs", ())) > 1:  # as Triton does for a key
            named = {**launch.given, **choice.all_kwargs()}
            is_old = hasattr(launch.kernel, "key_idx")
            launch.kernel.pre_hook(launch.args if is_old else named, reset_only=True)
        checks = {"GPU": winner["device_name"], "source": winner.get("code")}
        if unknown := " or ".join(what for what, value in checks.items() if not value):
            self._tell(launch.name, f"its winner is used, though its run recorded no {unknown}.")
        return choice
