"""PyTorch programs on a GPU, whose results are compared with f64 on the CPU."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

TOLERANCES = {torch.double: 1e-13, torch.float: 2e-5, torch.half: 3e-3, torch.bfloat16: 3e-2}
# An f32 product of this size needs a workspace.
SIDE = 1536


def random(*shape: int, dtype: torch.dtype = torch.float) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=dtype)


def exact(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().to(torch.promote_types(tensor.dtype, torch.double))


def check(result: torch.Tensor, expected: torch.Tensor, tolerance: float | None = None) -> None:
    error = ((exact(result) - expected).abs().max() / expected.abs().max()).item()
    assert error <= (tolerance or TOLERANCES[result.real.dtype]), (
        error,
        result.dtype,
        result.shape,
    )


def products(name: str) -> None:
    dtype = getattr(torch, name)
    for m, n, k in [(1024, 768, 512), (301, 203, 105)]:
        shapes = [(m, k), (n, k), (n,), (m, n)]
        a, b, bias, c = [random(*shape, dtype=dtype) for shape in shapes]
        product = exact(a) @ exact(b).T
        check(torch.mm(a, b.T), product)
        check(torch.mm(a, a.mH), exact(a) @ exact(a).mH)
        check(torch.addmm(bias, a, b.T), product + exact(bias))
        check(torch.addmm(c, a, b.T, alpha=0.5, beta=-2), product / 2 - 2 * exact(c))
        check(torch.mv(a, b[0]), product[:, 0])
    a, b = random(6, 128, 64, dtype=dtype), random(6, 64, 256, dtype=dtype)
    check(torch.bmm(a, b), exact(a) @ exact(b))


def network() -> tuple[torch.nn.Module, torch.nn.Module, torch.Tensor]:
    """A model, its copy in f64 on the CPU, and an input."""
    layers = torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)
    model = torch.nn.Sequential(*layers)
    reference = copy.deepcopy(model).double()
    return model.cuda(), reference, random(2048, 512)


def backward(precision: str) -> None:
    model, reference, x = network()
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
        y = model(x)
    y.float().square().sum().backward()
    expected = reference(exact(x))
    expected.square().sum().backward()
    tolerance = {"f32": 5e-5, "tf32": 5e-3, "autocast": 5e-2}[precision]
    check(y, expected.detach(), tolerance)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        check(ours.grad, theirs.grad, tolerance)


def compiled() -> None:
    model, reference, x = network()
    with torch.no_grad():
        check(torch.compile(model, fullgraph=True)(x), reference(exact(x)))


def streams_and_threads() -> None:
    a, b = random(SIDE, SIDE), random(SIDE, SIDE)
    torch.cuda.synchronize()

    def work(scale: int) -> torch.Tensor:
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            total = sum((a * scale) @ b for _ in range(8))
        stream.synchronize()
        return total

    with ThreadPoolExecutor(6) as pool:
        totals = list(pool.map(work, range(1, 13)))
    product = exact(a) @ exact(b)
    for scale, total in enumerate(totals, 1):
        check(total, 8 * scale * product)


def graphs() -> None:
    inputs, b = [random(SIDE, SIDE) for _ in range(3)], random(SIDE, SIDE)
    # This makes cuBLAS's handle. The large product is first compiled during a capture.
    torch.mm(b[:8], b[:, :8])
    captured = []
    for a in inputs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = (a @ b) @ b
        captured.append((graph, torch.cuda.Stream(), result))
    for a in inputs:
        a.normal_()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    for _ in range(20):
        for graph, stream, _ in captured:
            with torch.cuda.stream(stream):
                graph.replay()
        eager = b @ b
    torch.cuda.synchronize()
    square = exact(b) @ exact(b)
    check(eager, square)
    for a, (_, _, result) in zip(inputs, captured, strict=True):
        check(result, exact(a) @ square)


class Products(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((256, 256), index + 1.0) @ torch.ones(256, 256)


def data_loader() -> None:
    b = random(256, 256)
    # The CPU's threads and the GPU are both in use before the workers are forked.
    check(Products()[0].cuda() @ b, 256 * exact(b).sum(0).expand(256, 256))
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    for index, a in enumerate(torch.utils.data.DataLoader(Products(), batch_size=None, **options)):
        check(a.cuda() @ b, 256 * (index + 1) * exact(b).sum(0).expand(256, 256))


def workspace() -> None:
    a, c = random(4096, 4096), random(4096, 4096)
    # PyTorch keeps a workspace for cuBLAS from the first call on.
    torch.mm(a[:8, :8], a[:8, :8])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    torch.mm(a, a, out=c)
    assert torch.cuda.max_memory_allocated() > allocated, "PyTorch lent no workspace"
    assert torch.cuda.memory_allocated() == allocated
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved
    check(c[:64], exact(a[:64]) @ exact(a))


def large_and_small() -> None:
    for side in (4096, 4):
        a = random(side, side)
        check((a @ a)[:64], exact(a[:64]) @ exact(a))


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](*sys.argv[2:])
