"""Plain products of PyTorch's tensors, which work on old versions too."""

import numpy as np
import pytest
import torch
from tensors import integers, on_each_device
from torch.autograd import forward_ad

import gemmux

IS_OLD = torch.__version__ < "2.6"


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_strided_batches(device: str, dtype: torch.dtype) -> None:
    a = integers(3, 70, 2, 41, device=device, dtype=dtype)[..., 1:].permute(0, 2, 1, 3)
    b, bias = integers(50, 40, device=device, dtype=dtype).T, integers(50, device=device)
    result = gemmux.matmul(a, b, bias=bias, activation="relu")
    assert (result.dtype, result.device) == (dtype, a.device)
    assert torch.equal(result, (a.double() @ b.double() + bias).relu().to(dtype))


@on_each_device
def test_vectors_promotion_and_empty_tensors(device: str) -> None:
    x = torch.arange(4, device=device)
    dot = gemmux.matmul(x.half(), x.double())
    assert (dot.shape, dot.dtype, dot.item()) == ((), torch.float64, 14)
    assert gemmux.matmul([1.0, 1, 1, 1], x.float().expand(2, 4).T).tolist() == [6, 6]
    empty = torch.empty(2, 0, device=device)
    assert gemmux.matmul(empty, empty.T).tolist() == [[0, 0], [0, 0]]
    negated = (x * 1j).conj().imag
    assert gemmux.matmul(negated, x.float()).item() == -14


@on_each_device
def test_weights_of_another_type(device: str) -> None:
    x, weight = integers(5, 40, device=device), integers(30, 40, device=device).clamp(-4, 4)
    names = ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
    for dtype in (getattr(torch, name) for name in names if hasattr(torch, name)):
        result = gemmux.matmul(x, weight.to(dtype).T, bias=weight[:, 0].bfloat16())
        assert result.dtype == torch.float32
        assert torch.equal(result, x @ weight.T + weight[:, 0])


@on_each_device
def test_out_is_written_in_place_and_may_overlap(device: str) -> None:
    a, whole = integers(300, 300, device=device), torch.ones(300, 600, device=device)
    gemmux.matmul(a, a, whole[:, ::2], beta=2)
    expected = (a.double() @ a.double()).float()
    assert torch.equal(whole[:, ::2], expected + 2) and whole[:, 1::2].eq(1).all()
    assert gemmux.matmul(a, a, a) is a and torch.equal(a, expected)


def test_a_parameter_is_taken_where_no_gradient_is_needed() -> None:
    weight = torch.nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        result = gemmux.matmul(weight, weight, bias=weight)
    assert type(result) is torch.Tensor and result.eq(3).all()


@on_each_device
def test_a_plain_call_stays_in_the_native_module(device: str, monkeypatch) -> None:
    x = torch.ones(2, 2, device=device)
    monkeypatch.setattr("gemmux._pytorch.as_tensors", None)
    assert gemmux.matmul(x, x.T, alpha=2, bias=x[0], activation="relu").eq(5).all()
    assert gemmux.matmul(x, x, x.clone(), beta=1).eq(3).all()


@pytest.mark.skipif(not IS_OLD, reason="this version has the operator")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_an_old_version_refuses_what_needs_the_operator() -> None:
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match="need PyTorch 2.6"):
        gemmux.matmul(x, x.clone().requires_grad_())
    with pytest.raises(ValueError, match="need PyTorch 2.6"), forward_ad.dual_level():
        gemmux.matmul(x, forward_ad.make_dual(x, x))
    with pytest.raises(ValueError, match="need PyTorch 2.6"):
        torch.jit.trace(lambda x: gemmux.matmul(x, x), x)
    with pytest.raises(RuntimeError, match="needs PyTorch 2.6"):
        gemmux.torch.enable()


def test_out_never_makes_a_gradient_silently_wrong() -> None:
    weight, x = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    for arguments in [(x, weight, x), (x, x, weight)]:
        with pytest.raises(ValueError, match="detach"):
            gemmux.matmul(*arguments)
    loss = (weight * x).sum()
    gemmux.matmul(weight.detach(), weight.detach(), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_refusals() -> None:
    x = torch.ones(2, 2)
    for b, error, words in [
        (torch.ones(3), ValueError, "can't multiply A"),
        (x.to_sparse(), TypeError, "to_dense"),
        (x.to("meta"), ValueError, "on cpu and meta"),
    ]:
        with pytest.raises(error, match=words):
            gemmux.matmul(x, b)


class Quantity(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


class Wrapper(torch.Tensor):
    """Like a DTensor, it has no data of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError


def in_every_role(value, plain) -> list:
    return [
        lambda: gemmux.matmul(value, plain),
        lambda: gemmux.matmul(plain, value),
        lambda: gemmux.matmul(plain, plain, value, beta=1),
        lambda: gemmux.matmul(plain, plain, bias=value),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@on_each_device
def test_tensors_that_carry_more_are_refused(device: str) -> None:
    x = torch.ones(2, 2, device=device)
    carriers = {
        "Quantity": x.as_subclass(Quantity),
        "Wrapper": torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2), device=x.device),
        "MaskedTensor": torch.masked.masked_tensor(x, x > 0),
        "nested tensor": torch.nested.nested_tensor([x, x]),
        "MaskedArray": np.ma.ones((2, 2)),
        "item of .* torch.Tensor": [x[0], x[1]],
    }
    if hasattr(x, "refine_names"):
        carriers["named tensor"] = x.refine_names("row", "column")
    for name, value in carriers.items():
        for call in in_every_role(value, x):
            with pytest.raises(TypeError, match=name):
                call()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("elements", [0, 64 * 64 - 1])
def test_a_storage_that_is_too_small_is_refused(device: str, dtype, elements: int) -> None:
    x, whole = (
        torch.ones(64, 32, device=device)[:32],
        torch.ones(64, 64, device=device, dtype=dtype),
    )
    shrunk = whole[32:, 32:]
    if IS_OLD:
        whole.storage().resize_(elements)
    else:
        whole.untyped_storage().resize_(elements * whole.element_size())
    for call in in_every_role(shrunk, x):
        with pytest.raises(ValueError, match="has no data"):
            call()
    assert gemmux.matmul(x, x).eq(32).all()


def test_a_tensor_of_zeros_that_are_not_stored_is_no_crash() -> None:
    for call in in_every_role(torch._efficientzerotensor(2, 2), torch.ones(2, 2))[:2]:
        with pytest.raises(ValueError, match="has no data"):
            call()


def test_python_floats_keep_their_bits_beside_float64() -> None:
    one = torch.ones((1, 1), dtype=torch.float64)
    assert gemmux.matmul(one, [[0.1]], bias=[0.2]).item() == 0.1 + 0.2
