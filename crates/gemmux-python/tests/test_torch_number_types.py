"""Complex and integer tensors, lazy conjugates and triangles, with PyTorch as the reference."""

from itertools import product

import numpy as np
import pytest
import torch
from tensors import integers, on_each_device
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import gemmux
import gemmux.torch


def gaussian(*shape: int, device: str = "cpu", dtype: torch.dtype = torch.cfloat) -> torch.Tensor:
    """Complex numbers whose parts are small integers."""
    parts = [integers(*shape, device=device, seed=seed) for seed in (1, 2)]
    return torch.complex(*parts).to(dtype)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble])
def test_a_lazy_conjugate_may_be_any_argument(device: str, dtype: torch.dtype) -> None:
    shapes = [(2, 40, 30), (30, 20), (2, 40, 20), (20,)]
    for flags in product((False, True), repeat=4):
        tensors = [gaussian(*shape, device=device, dtype=dtype) for shape in shapes]
        a, b, out, bias = (x.conj() if flag else x for x, flag in zip(tensors, flags, strict=True))
        expected = 1j * (a @ b) + (2 - 1j) * out + bias
        assert torch.equal(gemmux.matmul(a, b), a @ b)
        assert torch.equal(gemmux.matmul(a, b, out, alpha=1j, beta=2 - 1j, bias=bias), expected)


@on_each_device
def test_a_product_with_the_adjoint_is_hermitian_and_copies_nothing(device: str) -> None:
    x = torch.randn(90, 70, dtype=torch.cfloat, device=device)
    for operand in (x, x.clone().requires_grad_()):
        gram = gemmux.matmul(operand.mH, operand)
        # Only an operand that is still a view of the other gives these exact results.
        assert torch.equal(gram, gram.mH) and not gram.diagonal().imag.any()
        torch.testing.assert_close(gram, x.mH @ x, rtol=1e-4, atol=1e-4)


def test_types_have_pytorchs_promotion() -> None:
    names = ["bool", "uint8", "int8", "int32", "int64", "bfloat16", "float32", "cfloat", "cdouble"]
    for first, second in product([getattr(torch, name) for name in names], repeat=2):
        a, b = integers(4, 5).abs().to(first), integers(5, 3).abs().to(second)
        result = gemmux.matmul(a, b)
        assert result.dtype == torch.promote_types(first, second), (first, second)
        assert torch.equal(result, (a.real.long() @ b.real.long()).to(result.dtype))


@pytest.mark.parametrize("kinds", ["ccc", "crr", "rcc"])
@pytest.mark.parametrize(
    "options", [{"alpha": 0.5}, {"alpha": 1 - 2j}, {"triangle": "lower"}], ids=str
)
def test_gradients(kinds: str, options: dict) -> None:
    dtypes = [torch.cdouble if kind == "c" else torch.double for kind in kinds]
    inputs = [
        torch.randn(shape, dtype=dtype, requires_grad=True)
        for shape, dtype in zip([(2, 2, 3), (2, 3), (2,)], dtypes, strict=True)
    ]

    def function(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return gemmux.matmul(a, b.mH, bias=None if "triangle" in options else bias, **options)

    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@on_each_device
def test_one_triangle_when_plain_and_when_traced(device: str) -> None:
    a, b = gaussian(9, 5, device=device), gaussian(5, 9, device=device)
    old = gaussian(9, 9, device=device)

    def both(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        out = gemmux.matmul(a.conj(), b, old.clone(), beta=1j, triangle="upper")
        return gemmux.matmul(a, b, triangle="lower"), out

    for function in (both, torch.compile(both, fullgraph=True, backend="aot_eager")):
        lower, out = function(a, b)
        assert torch.equal(lower, (a @ b).tril())
        assert torch.equal(out, (a.conj() @ b + 1j * old).triu() + old.tril(-1))


def outcome(call, *tensors: torch.Tensor) -> object:
    try:
        return call(*(x.clone() for x in tensors)).tolist()
    except RuntimeError as error:
        return str(error)


@pytest.mark.parametrize("dtype", [torch.cfloat, torch.int8, torch.int64, torch.bool], ids=str)
def test_enable_gives_pytorchs_results_and_errors(dtype: torch.dtype) -> None:
    make = gaussian if dtype.is_complex else lambda *shape: (40 * integers(*shape)).to(dtype)
    tensors = [make(*shape) for shape in [(24, 32), (32, 24), (24, 24)]]
    calls = [
        lambda a, b, c: a @ b,
        lambda a, b, c: a.conj() @ a.mH,
        lambda a, b, c: torch.bmm(b.mH[None], b[None]),
        lambda a, b, c: torch.mm(a, b, out=c.conj()),
        lambda a, b, c: torch.addmm(c.conj(), a, b),
        lambda a, b, c: torch.addmm(c.conj(), a, b, beta=-2, alpha=3),
        lambda a, b, c: torch.addmm(c, a, b, beta=0.5),
        lambda a, b, c: c.addmm_(a, b, alpha=1j),
        lambda a, b, c: c.conj().addmm_(a, b),
    ]
    expected = [outcome(call, *tensors) for call in calls]
    gemmux.torch.enable()
    try:
        assert [outcome(call, *tensors) for call in calls] == expected
    finally:
        gemmux.torch.disable()
    if not dtype.is_complex:
        assert (gemmux.torch.report().taken > 0) == (dtype != torch.bool)


def test_a_complex_scalar_of_numpy_is_whole_when_gradients_are_recorded() -> None:
    z = torch.ones(2, 2, dtype=torch.cfloat, requires_grad=True)
    assert (gemmux.matmul(z, z, alpha=np.complex64(1 + 2j)) == 2 + 4j).all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64, torch.bool])
def test_beta_scales_integers_alike_when_the_product_is_observed(dtype: torch.dtype) -> None:
    a = torch.full((2, 2), 100).to(dtype)
    expected = gemmux.matmul(a, a, a.clone(), beta=1.0)
    with FlopCounterMode(display=False):
        assert torch.equal(gemmux.matmul(a, a, a.clone(), beta=1.0), expected)
