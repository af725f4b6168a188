"""`gemmux.torch.enable()`, with PyTorch's own kernels as the reference."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from tensors import exact_product, integers, needs_cuda
from torch.nn import functional
from torch.testing import assert_close

import gemmux.torch

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not IS_HOPPER, reason="there is no H100 or H200")
HAS_ONEDNN_BF16 = (
    torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
)
CPU = gemmux.devices()[0]
needs_a_slower_blas = pytest.mark.skipif(
    not CPU.architecture.startswith("avx")
    or ("Intel" in CPU.model and torch.backends.mkl.is_available()),
    reason="PyTorch's BLAS keeps its products on this CPU",
)
# A device, a type, and an m, n and k on which gemmux is faster.
on_taken_sizes = pytest.mark.parametrize(
    ("device", "dtype", "sizes"),
    [
        pytest.param("cpu", torch.float32, (16, 24, 32), marks=needs_a_slower_blas),
        pytest.param("cpu", torch.float64, (16, 24, 32), marks=needs_a_slower_blas),
        pytest.param("cuda", torch.float32, (1024, 1280, 1024), marks=needs_hopper),
        pytest.param("cuda", torch.bfloat16, (1025, 2049, 1023), marks=needs_hopper),
    ],
)


@contextmanager
def enabled():
    gemmux.torch.enable()
    try:
        yield
    finally:
        gemmux.torch.disable()


def reasons() -> set:
    return {calls.reason for calls in gemmux.torch.report().calls}


def assert_taken(call, *inputs: torch.Tensor) -> None:
    expected = call(*(x.double().clone() for x in inputs)).to(inputs[0].dtype)
    with enabled():
        result = call(*(x.clone() for x in inputs))
    assert reasons() == {None}, gemmux.torch.report()
    assert_close(result, expected, rtol=0, atol=0, check_stride=True)


@on_taken_sizes
@pytest.mark.parametrize(
    "call",
    [
        lambda a, b, c: torch.mm(a[0], b[0]),
        lambda a, b, c: torch.mm(a[0], b[0], out=c[0]),
        lambda a, b, c: torch.mm(b[0].T, a[0].T, out=c[0].T),
        lambda a, b, c: torch.bmm(a, b),
        lambda a, b, c: torch.bmm(a, b[:1].expand(2, -1, -1), out=c),
        lambda a, b, c: torch.addmm(c[0, 0], a[0], b[0]),
        lambda a, b, c: torch.addmm(c[0, :, :1], a[0], b[0], beta=-2, alpha=0.5),
        lambda a, b, c: torch.addmm(c[0] * torch.nan, a[0], b[0], beta=0),
        lambda a, b, c: torch.addmm(c[0], a[0], b[0], out=c[1]),
        lambda a, b, c: torch.addmm(c[0], a[0], b[0], beta=3, out=c[0]),
        lambda a, b, c: c[0].addmm_(a[0], b[0], alpha=2),
        lambda a, b, c: torch._addmm_activation(c[0, 0], a[0], b[0]),
        lambda a, b, c: torch.baddbmm(c[0, 0, 0], a, b, beta=2),
        lambda a, b, c: torch.baddbmm(c[0].clone(), a, b, out=c),
        lambda a, b, c: c.baddbmm_(a, b, beta=-1),
        lambda a, b, c: functional.linear(a, b[0].T.contiguous(), c[0, 0]),
        lambda a, b, c: a @ b[0],
        lambda a, b, c: torch.einsum("bik,bkj->bij", a, b),
    ],
)
def test_every_form_is_taken(call, device: str, dtype: torch.dtype, sizes: tuple) -> None:
    m, n, k = sizes
    shapes = [(2, m, k), (2, k, n), (2, m, n)]
    assert_taken(call, *(integers(*shape, device=device, dtype=dtype) for shape in shapes))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_products_are_taken_unless_onednn_has_them(dtype: torch.dtype) -> None:
    a, x, y = (integers(*shape, dtype=dtype) for shape in [(100, 70), (70,), (100,)])
    with enabled():
        a @ a.T
    if reasons() != {None}:
        assert HAS_ONEDNN_BF16 and reasons() == {"oneDNN has 16-bit kernels for this CPU"}
        return
    for call in [
        lambda a, x, y: a @ a.T,
        lambda a, x, y: torch.mv(a, x),
        lambda a, x, y: torch.mv(a, x, out=y),
        lambda a, x, y: torch.addmv(y[:1], a, x, beta=2),
        lambda a, x, y: y.addmv_(a, x),
    ]:
        assert_taken(call, a, x, y)


@on_taken_sizes
def test_a_fused_gelu_is_pytorchs(device: str, dtype: torch.dtype, sizes: tuple) -> None:
    m, n, k = sizes
    inputs = [integers(*shape, device=device, dtype=dtype) / 4 for shape in [(n,), (m, k), (k, n)]]
    linear = torch.addmm(*(x.double() for x in inputs))
    expected = functional.gelu(linear, approximate="tanh" if device == "cuda" else "none")
    with enabled():
        result = torch._addmm_activation(*inputs, use_gelu=True)
    # The two forms of GELU differ by up to 5e-4.
    assert_close(result, expected.to(dtype), rtol=16 * torch.finfo(dtype).eps, atol=5e-5)
    assert reasons() == {None}


A = integers(32, 32)


class Image(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda: A[:2, :2] @ A[:2, :2],
        lambda: A.bool() @ A.bool(),
        lambda: torch.mm(A * 1j, A * 1j, out=(A * 1j).conj()),
        lambda: A.to_sparse() @ A,
        lambda: torch.addmm(A, A.to_sparse_csr(), A),
        lambda: A.as_subclass(Image) @ A,
        lambda: A[:0] @ A,
        lambda: torch.mm(A, A, out=torch.empty(0)),
        lambda: torch.addmm(A, A * torch.nan, A, alpha=0),
        lambda: torch.mm(A, A[:31]),
        lambda: torch.mm(A, A[0]),
        lambda: torch.mm(A, A.double()),
        lambda: torch.mm(A, A, out=A.double()),
        lambda: torch.mm(A, A, out=torch.empty(32).expand(32, 32)),
        lambda: torch.bmm(A[None], A.expand(2, -1, -1)),
        lambda: torch.addmm(A[0, :3], A, A, beta=0),
        lambda: torch.addmm(A[None], A, A),
        lambda: torch.addmm(A.double(), A, A),
        lambda: torch.addmm(A, A, A, alpha=1j),
        lambda: torch.addmm(A, A, A, alpha=1e300),
        lambda: A[0].clone().addmm_(A, A),
    ],
)
def test_other_calls_get_pytorchs_result_or_error(call) -> None:
    def outcome():
        try:
            return call(), None
        except (RuntimeError, IndexError) as error:
            return None, (type(error), str(error))

    expected, expected_error = outcome()
    with enabled():
        result, error = outcome()
    assert reasons() and None not in reasons()
    assert error == expected_error and type(result) is type(expected)
    assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(A, "refine_names"), reason="this version has no named tensors")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_names_are_kept() -> None:
    with enabled():
        assert (A.refine_names("i", "k") @ A.refine_names("k", "j")).names == ("i", "j")


def test_products_of_shapes_alone_are_not_reported() -> None:
    with enabled():
        assert (A.to("meta") @ A.to("meta")).shape == A.shape
    assert not reasons()


def test_a_negated_view_is_read_as_such() -> None:
    with enabled():
        result = (A * 1j).conj().imag @ A
    assert torch.equal(result, -A @ A)


@on_taken_sizes
def test_backward_passes_and_other_threads_are_served(device: str, dtype, sizes: tuple) -> None:
    m, n, k = sizes
    a, b, grad = (
        integers(*shape, device=device, dtype=dtype) for shape in [(m, k), (k, n), (m, n)]
    )
    expected = exact_product(grad, b.T), exact_product(a.T, grad)
    inputs = a.requires_grad_(), b.requires_grad_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with enabled():
            gradients = pool.submit(lambda: torch.autograd.grad(a @ b, inputs, grad)).result()
    assert (gemmux.torch.report().taken, gemmux.torch.report().passed_on) == (3, 0)
    assert_close(gradients, expected, rtol=0, atol=0)


@needs_a_slower_blas
def test_a_transformer_layer_trains_and_infers_as_before() -> None:
    torch.manual_seed(0)
    stock = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    ours, x = copy.deepcopy(stock), torch.randn(2, 16, 32)

    def run(model):
        model(x).square().sum().backward()
        with torch.inference_mode():
            return model.eval()(x), [parameter.grad for parameter in model.parameters()]

    with enabled():
        results = run(ours)
    assert gemmux.torch.report().taken >= 16
    assert_close(results, run(stock), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=needs_a_slower_blas), pytest.param("cuda", marks=needs_hopper)],
)
def test_compiled_functions_are_served(device: str) -> None:
    size = 32 if device == "cpu" else 1024
    compiled = torch.compile(lambda a, b: a @ b, fullgraph=True, dynamic=True)
    a, b = integers(size + 8, size, device=device), integers(size, size + 16, device=device)
    with enabled():
        compiled(a, b)
        before = gemmux.torch.report().taken
        result = compiled(a, b)
    assert (gemmux.torch.report().taken, reasons()) == (before + 1, {None})
    assert torch.equal(result, exact_product(a, b))


@needs_a_slower_blas
def test_the_report_and_disable() -> None:
    with enabled():
        gemmux.torch.enable()
        assert gemmux.torch.is_enabled()
        A @ A, A @ A, A[:1, :1] @ A[:1, :1]
    A @ A
    gemmux.torch.disable()
    assert not gemmux.torch.is_enabled()
    assert [" ".join(line.split()) for line in str(gemmux.torch.report()).splitlines()] == [
        "gemmux took 2 of PyTorch's products and passed on 1",
        "2 mm CPU f32 taken",
        "1 mm CPU f32 passed on: too small to gain",
    ]


def test_it_is_switched_while_other_threads_multiply() -> None:
    expected, stop = A @ A, threading.Event()

    def multiply() -> None:
        while not stop.is_set():
            assert torch.equal(A @ A, expected)

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(multiply) for _ in range(2)]
        try:
            for _ in range(20):
                with enabled():
                    A @ A
        finally:
            stop.set()
        assert [future.result() for future in futures] == [None, None]


@needs_a_slower_blas
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_pytorchs_thread_limit_holds(run_python) -> None:
    program = """
import os, torch, gemmux.torch
torch.set_num_threads(1)
gemmux.set_num_threads(4)
gemmux.torch.enable()
a = torch.ones(1000, 1000)
before = len(os.listdir("/proc/self/task"))
a[:32] @ a, gemmux.matmul(a[:32], a)
print(gemmux.torch.report().taken, len(os.listdir("/proc/self/task")) - before)
"""
    assert run_python(program).split() == ["1", "0"]


@needs_a_slower_blas
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_products_run_on_pytorchs_threads(run_python) -> None:
    program = """
import pathlib, torch, gemmux.torch
torch.set_num_threads(2)
gemmux.torch.enable()
a = torch.ones(1000, 1000)
print((a[:32] @ a).eq(1000).all().item(), gemmux.torch.report().taken)
print(sum("gemmux" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    assert run_python(program).split() == ["True", "1", "0"]


@needs_hopper
def test_the_precision_that_was_asked_for_holds() -> None:
    a, identity = torch.eye(1024, device="cuda") * (1 + 2.0**-20), torch.eye(1024, device="cuda")
    with enabled():
        assert torch.equal(a @ identity, a)
    assert reasons() == {None}
    torch.set_float32_matmul_precision("high")
    try:
        with enabled():
            a @ identity
        assert reasons() == {"the program allows TF32"}
    finally:
        torch.set_float32_matmul_precision("highest")


@needs_cuda
def test_mixed_devices_get_pytorchs_error() -> None:
    a = torch.ones(1024, 1024, device="cuda")
    for call in [lambda: a @ a.cpu(), lambda: torch.addmm(a[0].cpu(), a, a)]:
        with enabled(), pytest.raises(RuntimeError, match="same device"):
            call()


@needs_hopper
def test_taken_products_are_captured() -> None:
    a, graph = torch.zeros(1024, 1024, device="cuda"), torch.cuda.CUDAGraph()
    with enabled(), torch.cuda.graph(graph):
        result = a @ a
    assert reasons() == {None}
    a.copy_(integers(1024, 1024, device="cuda"))
    graph.replay()
    assert torch.equal(result, exact_product(a, a))
