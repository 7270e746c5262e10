"""Launches that a job under ``run --tune`` has handed over, in the place of a spec's kernels.

The backend names the one in hand in a file. It is a whole sweep, whose ids begin at ``first_id``.
"""

import contextlib
import functools
import importlib
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpumon.errors import InputError
from gpumon.probe.site._gpumon_probe.winners import grid_of
from gpumon.search.random import Shuffle
from gpumon.spec import Kernel
from gpumon.worker import failures
from gpumon.worker.buffers import snapshot
from gpumon.worker.channel import Json
from gpumon.worker.check import Wrong
from gpumon.worker.compare import is_tensor, rounding_of
from gpumon.worker.identity import Identity
from gpumon.worker.loader import Spec
from gpumon.worker.observed import COUNT_OF, Observed, Sums
from gpumon.worker.search import Point, Search
from gpumon.worker.sketch import Parts


class _NoIdentity(Identity):
    """The code comes with each launch, so it cannot change under the results."""

    def __init__(self) -> None:
        pass

    def at_start(self, imports: set[str], known: list[str]) -> dict[str, str]:
        return {}

    def news(self) -> dict[str, str]:
        return {}


def spec_of_launches(folder: Path) -> Spec:
    import torch
    import triton  # noqa: F401

    torch.set_num_threads(1)  # the CPU only checks outputs, and its other cores are compiling
    return Spec(str(folder), [], set(), _NoIdentity())


def search_of(spec: Spec, seed: int | None) -> "Search | LaunchSearch":
    return Search(spec, seed) if spec.kernels else LaunchSearch(Path(spec.path), seed)


class LaunchSearch:
    """As ``Search``, but a candidate's id goes by its config, whatever the order."""

    end = 0

    def __init__(self, folder: Path, seed: int | None) -> None:
        self._folder, self._seed = folder, seed
        self._launch: _Captured | None = None
        with contextlib.suppress(InputError):  # now, since a candidate's timeout may be short
            self._current()

    def fingerprint(self) -> str:
        return ""

    def count(self) -> tuple[int, bool]:
        return len(self._current().ask["listed"]), True

    def batch(self, position: int, count: int, skip: object = ()) -> tuple[list[Json], int | None]:
        launch = self._current()
        ask, order, end = launch.ask, list(launch.ask["listed"]), position + count
        if self._seed is not None:  # any sample must hold the reference
            rest = order[(kept := int(ask["reference"] is not None)) :]
            shuffle = Shuffle(len(rest), str(self._seed))
            order[kept:] = [rest[shuffle[place]] for place in range(len(rest))]
        named = {"kernel": launch.name, "shape": ask["shape"]}
        return [
            {"id": launch.first_id + index, **named, "config": ask["configs"][index]}
            for index in order[position:end]
        ], end if end < len(order) else None

    def near(self, like: Json, count: int) -> list[Json]:
        """A launch has few enough configs for a model to list them all."""
        return []

    def point(self, candidate_id: int) -> Point:
        launch = self._current()
        index = candidate_id - launch.first_id
        kernel = Kernel(launch.name, lambda *_: launch.case(index), [], [], None)
        return Point(kernel, launch.ask["shape"], launch.ask["configs"][index])

    def _current(self) -> "_Captured":
        try:
            folder, *about = json.loads((self._folder / "current").read_bytes())
            if not (self._launch and self._launch.folder.name == folder):
                self._launch = None  # so that two are never held
                self._launch = _Captured(self._folder / folder, *about)
        except Exception as error:
            raise InputError(f"a worker cannot load it: {failures.describe(error)}") from error
        return self._launch


class _Copy(NamedTuple):
    """The bytes of one of the job's storages, and those that follow it."""

    now: Any
    was: Any
    margin: Any
    mark: int

    def holds(self, address: int) -> bool:
        return bool(0 <= address - self.now.data_ptr() < len(self.now))

    def has_changed(self) -> bool:
        return bool((self.now != self.was).any())

    def is_overrun(self) -> bool:
        return bool((self.margin != self.mark).any())

    def put_back(self, view: Any) -> None:
        """Only that part of it."""
        item, steps = view.element_size(), view.stride()
        sizes = [size if step else 1 for size, step in zip(view.shape, steps, strict=True)]
        layout = [*sizes, item], [*(step * item for step in steps), 1]
        start = view.data_ptr() - self.now.data_ptr()
        self.now[start:].as_strided(*layout).copy_(self.was[start:].as_strided(*layout))


class _Tensors:
    """They take memory only while a case holds this, since the job needs its GPU back."""

    def __init__(self, path: Path, memories: list[Any]) -> None:
        torch, self._memories = sys.modules["torch"], memories
        self.after_call: Callable[[], object] | None = None
        """The tuner's ``post_hook``, while that is owed."""
        saved = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
        self._copies: list[_Copy] = []
        for number, memory in enumerate(memories):
            memory.whole.untyped_storage().resize_(len(memory.whole))
            now, margin = memory.whole[memory.padding :].tensor_split([memory.size])
            was = saved[memory.start : memory.start + memory.size].to(memory.device)
            self._copies.append(_Copy(now, was, margin, 1 + number % 63))

    def end_call(self) -> None:
        after_call, self.after_call = self.after_call, None
        if after_call:
            after_call()

    def restore(self) -> None:
        self.end_call()
        for copy in self._copies:
            copy.now.copy_(copy.was)
            copy.margin.fill_(copy.mark)

    def behind(self, views: Parts) -> dict[str, _Copy]:
        """Of all but those that a hook has made larger, or replaced."""
        ends = {name: each[(-1,) * each.ndim].data_ptr() for name, each in views.items()}
        return {n: c for n, at in ends.items() for c in self._copies if c.holds(at)}

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # a poisoned context
            self.end_call()
            for memory in self._memories:
                memory.whole.untyped_storage().resize_(0)


class _Captured:
    def __init__(self, folder: Path, first_id: int, name: str) -> None:
        self.folder, self.first_id, self.name = folder, first_id, name
        self.ask = json.loads((folder / "ask.json").read_bytes())
        for name, value in self.ask["environment"].items():
            if not name.endswith("_VISIBLE_DEVICES"):
                os.environ[name] = value
        sys.path += [each for each in self.ask["path"] if each not in sys.path]
        os.chdir(self.ask["cwd"])
        shipping = importlib.import_module("_gpumon_probe.shipping")
        self._parts, self._memories = shipping.unpack(str(folder))
        for memory in self._memories:
            memory.whole.untyped_storage().resize_(0)
        if allocator := self._parts["allocator"]:
            sys.modules["triton"].set_allocator(allocator)
        self._held: Callable[[], _Tensors | None] = lambda: None
        self._expected: Parts | None = None
        self._is_warm = self.ask["gpu"] is not None

    def case(self, index: int, is_checked: bool = True) -> Observed:
        tensors = self._held() or _Tensors(self.folder / "tensors", self._memories)
        self._held = weakref.ref(tensors)
        call = _ConfigCall(self._parts, index, tensors)
        if not self._is_warm:  # the interpreter times one call, and its first is slow
            call.reset()
            call.run()
            self._is_warm = True
        own: Json = {"reset": call.reset, "output": call.output, "sums": call.sums}
        own["launch"] = self._parts["notes"][index]
        if self.ask["reference"] is None or not is_checked:
            return Observed(call.run, **own)
        shipped = self.case(self.ask["reference"], is_checked=False)
        expected = functools.partial(self._output_of, shipped)
        return Observed(call.run, expected, shipped=shipped, **own)

    def _output_of(self, shipped: Observed) -> Parts:
        if self._expected is None:
            assert shipped.reset
            shipped.reset()
            shipped.run()
            parts = shipped.output().items()
            self._expected = {name: p.cpu() if is_tensor(p) else p for name, p in parts}
        return self._expected


class _ConfigCall:
    """One config's launch. The config's hook is timed, since the job calls it at every launch."""

    def __init__(self, parts: Json, index: int, tensors: _Tensors) -> None:
        self._kernel, self._tensors = parts["kernel"], tensors
        self._args, self._kwargs = parts["calls"][index]
        self._named = dict(zip(self._kernel.arg_names, self._args, strict=False)) | self._kwargs
        self._config_hook = parts["config_hooks"][index] or _nothing
        hooks: tuple[Any, Any] = parts["hooks"] or (_nothing, _nothing)
        self._pre_hook, self._post_hook = hooks
        self._for_hooks = self._named if parts["hooks_take_names"] else self._args

    def _given(self) -> Parts:
        return dict(pair for each in self._named.items() for pair in _tensors_in(*each))

    def _fillers(self) -> dict[str, tuple[Any, float]]:
        floats = (pair for pair in self._given().items() if pair[1].is_floating_point())
        return {name: (each, (33 + n % 31) / 128) for n, (name, each) in enumerate(floats)}

    def reset(self) -> None:
        self._tensors.restore()
        self._pre_hook(self._for_hooks)
        self._tensors.after_call = functools.partial(
            self._post_hook, self._for_hooks, exception=None
        )

    def run(self) -> None:
        try:
            self._config_hook(self._named)
            self._kernel.run(*self._args, **self._kwargs)
        except Exception as error:
            self._tensors.after_call = None
            self._post_hook(self._for_hooks, exception=error)
            raise

    def output(self) -> Parts:
        """How many values it writes in each tensor, and the tensors that it writes.

        ``torch.empty`` often hands out an earlier call's right answer, which a config that leaves
        values unwritten would pass off as its own. So writes are counted, on other values.
        """
        given, floats = self._given(), self._fillers()
        copies = self._tensors.behind(given)
        if overrun := next((name for name, each in copies.items() if each.is_overrun()), None):
            raise Wrong(f"It writes past the end of {overrun}")
        written = {name: each for name, each in copies.items() if each.has_changed()}
        changed = snapshot({n: t for n, t in given.items() if n in written or n not in copies})
        self._tensors.end_call()
        for name, each in written.items():
            each.put_back(given[name])
        beside = "changed" if any(each.has_changed() for each in written.values()) else "unchanged"
        counts = self._count_writes(floats)
        if not (changed or any(counts.values())):
            changed = self._rewritten({n: t for n, t in given.items() if n not in floats})
        self._tensors.restore()
        unchanged = {n: given[n] for n, count in counts.items() if count and n not in changed}
        counted = {COUNT_OF + n: count for n, count in counts.items()}
        parts = {**counted, **changed, **snapshot(unchanged)}
        results = {name: given[name] for name, count in counts.items() if count}
        if results and not any((parts[name] != 0).any() for name in results):
            self._count_writes(floats)  # a warm-up on zeros gives zeros, whatever a config drops
            parts |= snapshot(results)
            self._tensors.restore()
        return parts and {**parts, "the memory beside its tensors": beside}

    def sums(self, name: str) -> Sums | None:
        with contextlib.suppress(Exception):  # it is no float, or the kernel insists on its values
            fillers, totals = self._fillers(), []
            tensor, _ = fillers[name]
            rounding = rounding_of(tensor)
            assert rounding
            for marks in ([], [*fillers.values()]):
                self._run_on([*marks, (tensor, 0)])
                total, norm = float(tensor.double().sum()), float(tensor.double().norm())
                totals.append((total, rounding.bias * (abs(total) + norm)))
            return Sums(grid_of(self._kwargs["grid"], self._named), tensor != 0, totals)
        return None

    def _count_writes(self, fillers: dict[str, tuple[Any, float]]) -> dict[str, int]:
        with contextlib.suppress(Exception):  # it may insist on its real values
            self._run_on([*fillers.values()])
            return {name: int((each != mark).sum()) for name, (each, mark) in fillers.items()}
        return {}

    def _rewritten(self, integers: Parts) -> Parts:
        """What it writes in each once that is cleared. A last resort, since they may be indices."""
        written: Parts = {}
        for name, each in integers.items():
            with contextlib.suppress(Exception):
                self._run_on([(each, 0)])
                written |= snapshot({name: each}) if each.any() else {}
        return written

    def _run_on(self, fillings: list[tuple[Any, float]]) -> None:
        self._tensors.restore()
        self._pre_hook(self._for_hooks, reset_only=True)
        self._config_hook(self._named)
        for tensor, value in fillings:
            tensor.fill_(value)
        self._kernel.run(*self._args, **self._kwargs)


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tensors in an argument. A descriptor and a reinterpreted tensor have a ``base``."""
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors_in(f"{name}[{index}]", item)
    elif is_tensor(tensor := getattr(value, "base", value)) and tensor.numel():
        yield name, tensor
