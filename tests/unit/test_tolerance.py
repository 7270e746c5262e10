"""The default tolerance: honest kernels all pass, and planted bugs all fail.

Each row gives an output and its reference. Low precision is emulated as a GPU has it: operands
are rounded or cut, products are exact, and sums are taken in float32 unless the row says otherwise.
"""

import itertools
import math
import os

import pytest

from gpumon import Case
from gpumon.worker.compare import compare

torch = pytest.importorskip("torch")
F = torch.nn.functional
F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SEEDS = range(int(os.environ.get("TOLERANCE_SEEDS", "1")))
HONEST, PLANTED = [], []


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, more only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


class OnGpu(torch.Tensor):
    is_cuda = True


def row(table, types=(F32, F16, BF16), sizes=(8, 192), draws=(torch.rand, torch.randn)):
    def add(kernel):
        for dtype, size, draw in itertools.product(types, sizes, draws):
            name = f"{kernel.__name__}-{str(dtype)[6:]}-{size}-{draw.__name__}"
            table.append(pytest.param(kernel, dtype, size, draw, id=name))

    return add


def operands(make, n, k=1024):
    return make(n, k).float(), make(k, n).float()


def exact(a, b):
    return a.double() @ b.double()


def in_parts(a, b, parts):
    return [x @ y for x, y in zip(a.chunk(parts, 1), b.chunk(parts, 0), strict=True)]


def cut_to(x, bits):
    return (x.view(torch.int32) & -(1 << (23 - bits))).view(F32)


def tf32(x):
    return cut_to((x.view(torch.int32) + 0x1000).view(F32), 10)


def attention(q, k, v, weights_as=lambda p: p, diagonal=0):
    scores = q @ k.T / math.sqrt(q.shape[1])
    scores = scores.masked_fill(~torch.ones_like(scores).bool().tril(diagonal), -math.inf)
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    return weights_as(weights) @ v / weights.sum(1, keepdim=True)


@row(HONEST)
def split_k(make, dtype, n):
    a, b = operands(make, n)
    return sum(in_parts(a, b, 8)).to(dtype), exact(a, b)


@row(HONEST)
def split_k_by_atomics_in_the_output_s_type(make, dtype, n):
    a, b = operands(make, n)
    return sum(part.to(dtype) for part in in_parts(a, b, 16)), (a @ b).to(dtype)


@row(HONEST, types=(F16, BF16))
def a_long_reduction_accumulated_in_low_precision(make, dtype, n):
    a, b = operands(make, n, 4096)
    return sum(part.to(dtype) for part in in_parts(a, b, 64 if dtype == BF16 else 256)), exact(a, b)


@row(HONEST, types=(F32,))
def tf32_rounded(make, dtype, n):
    a, b = operands(make, n)
    return tf32(a) @ tf32(b), a @ b


@row(HONEST, types=(F32,))
def tf32_cut_off_as_triton_does(make, dtype, n):
    a, b = operands(make, n)
    return cut_to(a, 10) @ cut_to(b, 10), a @ b


@row(HONEST, types=(F32,))
def tf32_twice_on_a_gpu(make, dtype, n):
    a, b = operands(make, n)
    out = cut_to(cut_to(a, 10) @ cut_to(b, 10), 10) @ cut_to(a, 10)
    return out.as_subclass(OnGpu), a @ b @ a


@row(HONEST, types=(F32,), sizes=(8, 1024))
def tf32_attention_on_a_gpu(make, dtype, n):
    q, k, v = make(3, n, 64)
    out = attention(*(cut_to(x, 10) for x in (q, k, v)), lambda p: cut_to(p, 10))
    return out.as_subclass(OnGpu), attention(q, k, v)


@row(HONEST, types=(BF16,))
def a_result_that_is_cut_off_not_rounded(make, dtype, n):
    a, b = operands(make, n)
    return cut_to(a @ b, 7).to(dtype), exact(a, b)


@row(HONEST, types=(F64, F32, F16, BF16), sizes=(1, 8, 512))
def a_reordered_row_sum(make, dtype, n):
    x = make(n, 4096).to(F64 if dtype == F64 else F32)
    return x.flip(1).reshape(n, 64, 64).sum(1).cumsum(1)[:, -1].to(dtype), x.double().sum(1)


@row(HONEST, types=(F16, BF16), sizes=(8, 512))
def a_tree_of_sums_in_low_precision(make, dtype, n):
    x = total = make(n, 4096)
    while total.shape[1] > 1:
        total = total[:, ::2] + total[:, 1::2]
    return total[:, 0], x.double().sum(1)


@row(HONEST, types=(E4M3, E5M2))
def fp8_in_and_out(make, dtype, n):
    a, b = operands(make, n)
    return (sum(part.half() for part in in_parts(a, b, 8)) / 16).to(dtype), exact(a, b) / 16


@row(HONEST, types=(E4M3,))
def fp8_with_a_14_bit_accumulator(make, dtype, n):
    a, b = operands(make, n)
    total = torch.zeros(n, n)
    for part in in_parts(a, b, 32):
        total = cut_to(total + part, 13)
    return total.half(), (a @ b).half()


@row(HONEST, sizes=(2, 64))
def softmax_with_fast_exp(make, dtype, n):
    x = make(n, 32768).float() * 3
    powers = torch.exp2((x - x.amax(1, keepdim=True)) * 1.442695)
    return (powers * (1 / powers.sum(1, keepdim=True))).to(dtype), x.double().softmax(1)


@row(HONEST, types=(F16, BF16), sizes=(2, 512))
def softmax_step_by_step_in_low_precision(make, dtype, n):
    x = make(n, 1024)
    powers = (x - x.amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True), x.softmax(1)


@row(HONEST, sizes=(8, 2048))
def causal_attention(make, dtype, n):
    q, k, v = make(3, n, 64).float()
    out = attention(q, k, v, lambda p: p.to(dtype).float())
    return out.to(dtype), attention(q.double(), k.double(), v.double()).to(dtype)


@row(HONEST, types=(F16, BF16), sizes=(8, 1024))
def attention_step_by_step_in_low_precision(make, dtype, n):
    q, k, v = make(3, n, 64)
    scores = (q.float() @ k.float().T).to(dtype) / 8
    out = (scores.softmax(1).float() @ v.float()).to(dtype)
    return out, (q.double() @ k.double().T / 8).softmax(1) @ v.double()


@row(HONEST, sizes=(2, 512))
def layernorm_in_one_pass(make, dtype, n):
    x, (weight, bias) = make(n, 1100).float(), make(2, 1100)
    mean = x.mean(1, keepdim=True)
    scale = ((x * x).mean(1, keepdim=True) - mean * mean + 1e-5).rsqrt()
    out = ((x - mean) * scale).to(dtype) * weight + bias
    return out, F.layer_norm(x.double(), (1100,), weight.double(), bias.double())


@row(HONEST, sizes=(8, 1000))
def cancellation(make, dtype, n):
    a, b, c = make(3, n, n)
    return a * b - c, a.double() * b.double() - c.double()


@row(HONEST, sizes=(8, 512))
def gelu_by_tanh(make, dtype, n):
    x = make(n, n)
    out = 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))
    return out, F.gelu(x.double(), approximate="tanh")


@row(PLANTED)
def a_dropped_tail_of_2_percent(make, dtype, n):
    a, b = operands(make, n, 1000)
    return (a[:, :980] @ b[:980]).to(dtype), (a @ b).to(dtype)


@row(PLANTED, types=(F64, F32, F16, BF16), sizes=(4, 512))
def a_row_sum_that_drops_2_percent(make, dtype, n):
    x = make(n, 4000).double()
    return x[:, :3920].sum(1).to(dtype), x.sum(1)


@row(PLANTED, types=(BF16,), sizes=(1, 8, 512))
def a_row_sum_that_skips_5_8_percent(make, dtype, n):
    x = make(n, 4350).float()
    return x[:, :4096].sum(1).to(dtype), x.sum(1).to(dtype)


@row(PLANTED, types=(F32,))
def a_dropped_tail_under_tf32_on_a_gpu(make, dtype, n):
    a, b = operands(make, n, 1000)
    return (tf32(a[:, :990]) @ tf32(b[:990])).as_subclass(OnGpu), a @ b


@row(PLANTED, types=(E4M3,), sizes=(192,), draws=(torch.randn,))
def a_dropped_tail_in_fp8(make, dtype, n):
    a, b = operands(make, n, 1000)
    return (a[:, :980] @ b[:980] / 16).to(dtype), exact(a, b) / 16


@row(PLANTED, sizes=(192,))
def a_tail_dropped_in_one_tile(make, dtype, n):
    a, b = operands(make, n, 1000)
    out = a @ b
    out[-32:, -32:] = a[-32:, :980] @ b[:980, -32:]
    return out.to(dtype), exact(a, b)


@row(PLANTED, sizes=(192,))
def a_tail_dropped_in_one_column(make, dtype, n):
    a, b = operands(make, n, 1000)
    out = a @ b
    out[:, -1] = a[:, :980] @ b[:980, -1]
    return out.to(dtype), exact(a, b)


@row(PLANTED, sizes=(32, 512))
def one_stale_tile(make, dtype, n):
    a, b = operands(make, n)
    out = a @ b
    out[16:32, 16:32] = torch.matmul(*operands(make, 16))
    return out.to(dtype), exact(a, b)


@row(PLANTED, sizes=(8, 1024))
def a_causal_mask_that_is_off_by_one(make, dtype, n):
    q, k, v = make(3, n, 64).float()
    return attention(q, k, v, diagonal=1).to(dtype), attention(q, k, v).to(dtype)


@row(PLANTED, sizes=(2, 64))
def softmax_padding_masked_with_zero(make, dtype, n):
    x = make(n, 980).float()
    return F.pad(x, (0, 44)).softmax(1)[:, :980].to(dtype), x.softmax(1).to(dtype)


@row(PLANTED, sizes=(2, 64))
def layernorm_that_counts_its_padding(make, dtype, n):
    x = make(n, 980).float()
    return F.layer_norm(F.pad(x, (0, 44)), (1024,))[:, :980].to(dtype), F.layer_norm(x, (980,))


@row(PLANTED, types=(F32,), sizes=(2, 64))
def layernorm_that_divides_by_n_less_1(make, dtype, n):
    x = make(n, 1024)
    out = (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)
    return out, F.layer_norm(x, (1024,), eps=0)


@row(PLANTED, sizes=(8, 512))
def a_scale_of_1_5_percent(make, dtype, n):
    x = make(n, n).double() * 1.1
    return (x * 1.015).to(dtype), x


@row(PLANTED, sizes=(8, 512))
def an_offset_of_2_percent(make, dtype, n):
    x = make(n, n).double()
    return (x + 0.02).to(dtype), x


@row(PLANTED, sizes=(8, 1100))
def one_wrong_value(make, dtype, n):
    x = make(n, n)
    out = x.clone()
    out[-1, -1] += 0.3
    return out, x


def problems(kernel, dtype, size, draw):
    """In PyTorch, and in NumPy where it has the type."""
    for seed in SEEDS:
        torch.manual_seed(seed)
        pair = kernel(lambda *shape: draw(shape).to(dtype), dtype, size)
        yield compare(*pair, Case(print))
        if dtype in (F64, F32, F16) and not pair[0].is_cuda:
            yield compare(*(each.numpy() for each in pair), Case(print))


@pytest.mark.parametrize(("kernel", "dtype", "size", "draw"), HONEST)
def test_an_honest_kernel_passes(kernel, dtype, size, draw):
    assert list(filter(None, problems(kernel, dtype, size, draw))) == []


@pytest.mark.parametrize(("kernel", "dtype", "size", "draw"), PLANTED)
def test_a_planted_bug_fails(kernel, dtype, size, draw):
    assert all(problems(kernel, dtype, size, draw))


def test_a_given_tolerance_is_the_bound_on_each_value():
    x = (torch.rand(64, 64) + 1).bfloat16()
    assert compare(x * 1.02, x, Case(print)) is not None
    assert compare(x * 1.02, x, Case(print, rtol=0.03, atol=0)) is None
    assert compare(x * 1.02, x, Case(print, atol=0.06)) is None
    assert compare(x * 1.02, x, Case(print, atol=1e-4)) is not None
    assert compare(x.float() + 1e-6, x.float(), Case(print, rtol=0, atol=0)) is not None
