"""Autotuned kernels of many kinds, for Triton's interpreter. Each is checked where it is used."""

import contextlib
import dataclasses
import functools
import os
import random
import threading
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
from beside import helpers  # the test writes it
from triton.runtime.interpreter import GridExecutor
from triton.tools.tensor_descriptor import TensorDescriptor

SCRIPT, N = os.getpid(), 100
SCALE, UNUSED_BY_BYTECODE = tl.constexpr(2), tl.constexpr(0)


def note(name, text=""):
    with Path(f"{name}.log").open("a") as file:
        print(os.getpid() == SCRIPT, text, file=file)


def configs(hook=None, **choices):
    [(name, values)] = choices.items()
    return [triton.Config({name: value}, pre_hook=hook) for value in values]


def by_clock(call, quantiles):
    began = time.perf_counter()
    call()
    return [time.perf_counter() - began] * 3


note("top")
torch.manual_seed(7), random.seed(7)
x = torch.randn(N)
generators = torch.get_rng_state(), random.getstate()


@triton.jit
def scaled(values, OFFSET: tl.constexpr = UNUSED_BY_BYTECODE):
    return values * SCALE + OFFSET


def misbehave(named):
    assert named["KIND"] is tl.float32
    if named["MODE"] == "aborts":
        os.abort()
    if named["MODE"] == "hangs":
        threading.Event().wait()


MODES = ["aborts", "hangs", "off", "half", "raises"]
MODES += [f"{mode}{n}" for mode, count in (("idle", 4), ("right", 7)) for n in range(count)]


@triton.autotune(configs(misbehave, MODE=MODES), key=["n"])
@triton.jit
def modes(source, out, n, KIND: tl.constexpr, MODE: tl.constexpr):
    tl.static_assert(MODE != "raises")
    at = tl.arange(0, 128)
    values = helpers.plus_one(scaled(tl.load(source + at, mask=at < n)))
    if MODE == "off":
        values += 1
    if MODE not in ("idle0", "idle1", "idle2", "idle3"):
        tl.store(out + at, values, mask=at < (n // 2 if MODE == "half" else n))


out = 2 * x + 1  # as torch.empty may hand it out
modes[(1,)](x, out, N, tl.float32)
assert modes.best_config.kwargs["MODE"].startswith("right") and torch.equal(out, 2 * x + 1)


@triton.autotune(configs(BLOCK=[16, 128, 256]), key=[])
@triton.jit
def number(out, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, at, mask=at < 100)


number[(1,)](torch.arange(N))


@dataclasses.dataclass
class Sizes:
    count: int


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes, self.lock = Sizes(N), threading.Lock()

    def grid(self):
        return lambda meta: (blocks(self.sizes.count, meta["BLOCK"]),)


@functools.lru_cache
def blocks(count, block):
    return triton.cdiv(count, block)


def look(named):
    source, same = named["source"], named["same"]
    is_shared = source.untyped_storage().data_ptr() == same.untyped_storage().data_ptr()
    note("layout", (source.stride(), source.data_ptr() % 16, is_shared, float(source.sum())))


@triton.heuristics({"STRIDE": lambda named: named["source"].stride(0)})
@triton.autotune(
    configs(look, BLOCK=[16, 32, 64, 128]),
    key=["n"],
    prune_configs_by={"early_config_prune": lambda all, named, **_: all[1:]},
    reset_to_zero=["total"],
    restore_value=["source"],
)
@triton.heuristics({"IS_EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
@triton.jit
def in_place(source, same, total, n, STRIDE, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at * STRIDE, mask=at < n, other=0)
    tl.store(source + at * STRIDE, values + 1, mask=at < n)
    tl.atomic_add(total, tl.sum(values))


whole, total = torch.ones(2 * N + 1), torch.zeros(1)
in_place[Layer().grid()](whole[1::2], whole, total, N)
assert total == N and whole.sum() == 3 * N + 1


class Picky(triton.runtime.Autotuner):
    def prune_configs(self, kwargs):
        return super().prune_configs(kwargs)[:-1]

    def _bench(self, *args, config, **kwargs):
        return super()._bench(*args, config=config, **kwargs)


class Stubborn(triton.runtime.Autotuner):
    def _bench(self, *args, config, **kwargs):
        return [1 / config.kwargs["BLOCK"]] * 3


def copier():
    @triton.jit
    def copy(source, out, AMOUNT: tl.constexpr, BLOCK: tl.constexpr):
        at = [tl.program_id(0) * BLOCK]
        out.store(at, source.load(at) + AMOUNT)

    return copy


def set_blocks(named):
    named["source"].block_shape = named["out"].block_shape = [named["BLOCK"]]


def launch_copy(kind, size, lock=None, **options):
    copy, choices = copier(), configs(set_blocks, BLOCK=[16, 32, 64])
    tuner = kind(copy, copy.arg_names, choices, ["AMOUNT"], None, None, **options)
    source, out = (TensorDescriptor.from_tensor(torch.zeros(64), [1]) for _ in "so")

    def grid(meta):
        with lock or contextlib.nullcontext():
            return (64 // meta["BLOCK"],)

    tuner[grid](source, out, size)
    assert out.base.sum() == 64 * size


hooks = {
    "pre_hook": lambda named, reset_only=False: reset_only or note("hooks", "pre"),
    "post_hook": lambda named, exception: note("hooks", f"post {int(named['out'].base.sum())}"),
}
launch_copy(Picky, 1, **hooks)
launch_copy(triton.runtime.Autotuner, 1)  # another kernel, of the same name and key
launch_copy(Stubborn, 2)
launch_copy(triton.runtime.Autotuner, 3, threading.Lock(), do_bench=by_clock)


def one_at_a_time(self, *args, call=GridExecutor.__call__, turn=threading.RLock(), **kwargs):  # noqa: B008
    with turn:
        return call(self, *args, **kwargs)


# The interpreter patches triton.language for each launch, so its own launches must not overlap.
# The tuning before them still does.
GridExecutor.__call__ = one_at_a_time
threads = [threading.Thread(target=launch_copy, args=(Picky, size)) for size in (4, 4, 5)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()


def only_here(named):
    assert os.getpid() == SCRIPT, "not at home"


@triton.autotune(configs(only_here, BLOCK=[16, 32]), key=[], do_bench=by_clock)
@triton.jit
def homesick(out, BLOCK: tl.constexpr):
    tl.store(out, 1.0)


homesick[(1,)](total)


@triton.autotune(configs(BLOCK=[16, 32]), key=[])
@triton.jit
def indirect(addresses, BLOCK: tl.constexpr):
    tl.store(tl.load(addresses).to(tl.pointer_type(tl.float32)), 5.0)


indirect[(1,)](torch.tensor([total.data_ptr()]))
assert total == 5
assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
print("done")
