"""Times products by quantised weights on a CUDA GPU against PyTorch's kernels, and checks them."""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import gemmux

# Outputs by inputs: Llama-8B's four layers, two of Qwen2-7B's, and one each of Phi-3 and Llama-70B.
LAYERS = "4096x4096,6144x4096,28672x4096,4096x14336,37888x3584,3584x18944,9216x3072,10240x8192"
# Calls rotate over copies of the weights that fill the L2 cache three times.
ROTATED_BYTES = 160 << 20
ROUNDS = 7
CHECKED_COLUMNS = 48
TINYGEMM_GROUP = 128

Call = Callable[[], Any]
Layer = tuple[int, ...]


def copies(make: Callable[[], Any], nbytes: int) -> list[Any]:
    return [make() for _ in range(-(-ROTATED_BYTES // nbytes))]


def graph_of(calls: Sequence[Call], rows: int) -> Callable[[], float]:
    """Captures the calls. The result replays them, and gives the microseconds for each."""
    calls = [*calls] * (-(-24 // len(calls)) if rows < 1024 else 1)
    calls[0]()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

    def replay() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the GPU busy while the host queues the second.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    torch.cuda.synchronize()
    return replay


def cublas(x: torch.Tensor, n: int) -> list[Call]:
    make = partial(torch.randn, n, x.shape[1], device="cuda", dtype=x.dtype)
    return [partial(functional.linear, x, w) for w in copies(make, 2 * n * x.shape[1])]


def tinygemm(x: torch.Tensor, n: int) -> list[Call]:
    k = x.shape[1]

    def make() -> Call:
        codes = torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
        scales = torch.randn(k // TINYGEMM_GROUP, n, 2, device="cuda", dtype=torch.bfloat16)
        packed = torch._convert_weight_to_int4pack(codes, 8)
        return partial(torch._weight_int4pack_mm, x.bfloat16(), packed, TINYGEMM_GROUP, scales)

    return copies(make, n * k // 2)


def check(x: torch.Tensor, weights: gemmux.Weights, result: torch.Tensor) -> None:
    """Compares some columns with f64. Each weight and each result may be rounded to 8 bits."""
    columns = torch.linspace(0, len(weights) - 1, CHECKED_COLUMNS, device="cuda").long()
    exact = x.double() @ weights.rows(columns).double().T
    error = (result[:, columns].double() - exact).norm() / exact.norm()
    if not error < 2**-8:
        raise SystemExit(f"{weights.format} by {len(x)} rows has a relative error of {error:.1e}")


def ours(x: torch.Tensor, weights: list[gemmux.Weights]) -> list[Call]:
    out = x.new_full((len(x), len(weights[0])), float("nan"))
    check(x, weights[0], gemmux.matmul(x, weights[0].T, out))
    return [partial(gemmux.matmul, x, w.T, out) for w in weights]


def in_turn(sides: dict[str, list[Call]], rows: int) -> dict[str, float]:
    replays = {name: graph_of(calls, rows) for name, calls in sides.items()}
    rounds = [{name: replay() for name, replay in replays.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in sides}


def packed(layers: list[Layer], formats: list[str]) -> dict[Layer, dict[str, gemmux.Weights]]:
    """Quantises random weights to each format, on the host."""
    with ThreadPoolExecutor() as pool:
        jobs = {}
        for layer in layers:
            plain = (torch.randn(layer, device="cuda", dtype=torch.bfloat16) / 50).cpu()
            jobs[layer] = {format: pool.submit(gemmux.pack, plain, format) for format in formats}
    return {layer: {name: job.result() for name, job in jobs[layer].items()} for layer in layers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", default="gptq4,q4_k,q6_k,fp8,bf16_12")
    parser.add_argument("--rows", default="1,4,16,64,256,1024,4096")
    parser.add_argument("--layers", default=LAYERS)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    options = parser.parse_args()
    dtype, ratios = getattr(torch, options.dtype), defaultdict(list)
    layers = [tuple(map(int, layer.split("x"))) for layer in options.layers.split(",")]
    for (n, k), on_host in packed(layers, options.formats.split(",")).items():
        weights = {name: copies(partial(w.to, "cuda:0"), w.nbytes) for name, w in on_host.items()}
        for rows in map(int, options.rows.split(",")):
            x = torch.randn(rows, k, device="cuda", dtype=dtype)
            peers = {"cuBLAS": cublas(x, n)} | ({"tinygemm": tinygemm(x, n)} if rows <= 16 else {})
            times = in_turn(peers | {name: ours(x, w) for name, w in weights.items()}, rows)
            cells = [f"{name} {times[name]:.1f} us" for name in peers]
            for name, w in weights.items():
                cells.append(f"{name} {times[name]:.1f} us, {w[0].nbytes / times[name] / 1e6:.2f} TB/s")
                ratios[name, "cuBLAS", rows].append(times["cuBLAS"] / times[name])
            print(f"{rows}x{n}x{k}:", "; ".join(cells), flush=True)
    for (name, peer, rows), values in sorted(ratios.items()):
        figures = statistics.geometric_mean(values), statistics.median(values), min(values)
        print(f"{name} over {peer}, {rows} rows:", ", ".join(f"{it:.2f}x" for it in figures))


if __name__ == "__main__":
    main()
