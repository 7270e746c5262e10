"""Triton kernels as libraries decorate them. Each fills ``out`` with the BLOCK that it ran with."""

import json
import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl

benched, launched = [], []


def do_bench(launch, quantiles):
    """The interpreter's own times are noise. The BLOCK nearest to an eighth of the size wins."""
    launch()
    benched.append(launched[-1])
    size, block = launched[-1]
    return [abs(size / 8 - block) + 1.0] * 3


def tuned(configs, kind=triton.runtime.Autotuner, **more):
    def decorate(kernel):
        return kind(kernel, kernel.arg_names, configs, ["n"], None, None, do_bench=do_bench, **more)

    return decorate


def blocks(values=(), **options):
    return [triton.Config({"BLOCK": size, **dict(values)}, **options) for size in (16, 64, 256)]


@triton.jit
def fill(out, n, value, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, value, places < n)


@tuned(blocks())
@triton.jit
def simple(out, n, BLOCK: tl.constexpr):
    fill(out, n, BLOCK, BLOCK)


FACTOR = tl.constexpr(2)


@triton.jit
def twice(value):
    return value * FACTOR // FACTOR


@tuned(blocks())
@triton.jit
def with_helper(out, n, BLOCK: tl.constexpr):
    fill(out, n, twice(BLOCK), BLOCK)


def set_flag(arguments):
    arguments["flag"].fill_(1)


@tuned(blocks({"KIND": tl.float32, "PAIR": (1, 0), "WORD": "fp32"}, pre_hook=set_flag))
@triton.jit
def hooked(
    out, n, flag, BLOCK: tl.constexpr, KIND: tl.constexpr, PAIR: tl.constexpr, WORD: tl.constexpr
):
    tl.static_assert(WORD == "fp32")
    fill(out, n, (tl.load(flag) * BLOCK * PAIR[0]).to(KIND), BLOCK)


@tuned(blocks(pre_hook=lambda arguments: set_flag(arguments)))
@triton.jit
def nameless_hook(out, n, flag, BLOCK: tl.constexpr):
    fill(out, n, tl.load(flag) * BLOCK, BLOCK)


class OwnTuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        self.calls = getattr(self, "calls", 0) + 1
        return super().run(*args, **kwargs)


@triton.heuristics({"ONE": lambda arguments: 1})
@tuned(blocks(), OwnTuner)
@triton.heuristics({"COPY": lambda arguments: arguments["BLOCK"]})
@triton.jit
def layered(out, n, BLOCK: tl.constexpr, ONE: tl.constexpr, COPY: tl.constexpr):
    fill(out, n, COPY * ONE, BLOCK)


def no_larger_than_limit(configs, arguments, **kwargs):
    return [each for each in configs if each.kwargs["BLOCK"] <= kwargs["limit"]]


@tuned(blocks(), prune_configs_by={"early_config_prune": no_larger_than_limit})
@triton.jit
def pruned(out, n, limit, BLOCK: tl.constexpr):
    fill(out, n, BLOCK, BLOCK)


@triton.heuristics({"COPY": lambda arguments: arguments["BLOCK"]})
@triton.jit
def plain(out, n, BLOCK: tl.constexpr, COPY: tl.constexpr):
    fill(out, n, COPY, BLOCK)


def launch(kernel, n, *args, dtype=torch.float32, grid=None, **kwargs):
    """The one value that it filled its output with."""

    def by_block(meta):
        launched.append((n, meta["BLOCK"]))
        return (triton.cdiv(n, meta["BLOCK"]),)

    out = torch.zeros(n, dtype=dtype)
    kernel[grid or by_block](out, n, *args, **kwargs)
    (value,) = out.unique().tolist()
    return int(value)


def launch_all(n):
    return {
        "simple": launch(simple, n),
        "with_helper": launch(with_helper, n),
        "hooked": launch(hooked, n, torch.zeros(1)),
        "nameless_hook": launch(nameless_hook, n, torch.zeros(1)),
        "layered": launch(layered, n),
        "pruned": launch(pruned, n, limit=256),
    }


if __name__ == "__main__":
    print(json.dumps([launch_all(128), launch_all(2048), len(benched)]))
