"""Times products by quantised weights on a CUDA GPU against PyTorch's kernels, and checks them."""

import argparse
import itertools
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
SAMPLES = 16
TINYGEMM_GROUP = 128
TINYGEMM_ROWS = 16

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


def scaled_mm(x: torch.Tensor, n: int) -> list[Call]:
    """fp8 by fp8, with a scale for each row of both, and without fast accumulation."""
    (m, k), fp8 = x.shape, torch.float8_e4m3fn
    codes, scales = (
        x.to(fp8),
        [x.new_ones(shape, dtype=torch.float32) for shape in [(m, 1), (1, n)]],
    )
    weights = copies(lambda: torch.randn(n, k, device="cuda").to(fp8), n * k)
    return [partial(torch._scaled_mm, codes, w.T, *scales, out_dtype=x.dtype) for w in weights]


def int_mm(x: torch.Tensor, n: int) -> list[Call]:
    def codes(rows: int) -> torch.Tensor:
        return (torch.randn(rows, x.shape[1], device="cuda") * 30).clamp(-127, 127).to(torch.int8)

    activations, weights = codes(len(x)), copies(partial(codes, n), n * x.shape[1])
    return [partial(torch._int_mm, activations, w.T) for w in weights]


def check(x: Any, weights: gemmux.Weights, result: torch.Tensor) -> None:
    """Compares some elements with f64. Each weight and each result may be rounded to 8 bits."""
    rows, cols = (torch.linspace(0, len(it) - 1, SAMPLES).long().cuda() for it in (x, weights))
    activations = x.rows(rows) if isinstance(x, gemmux.Weights) else x.float()[rows]
    exact = activations.double() @ weights.rows(cols).double().T
    error = (result[rows][:, cols].double() - exact).norm() / exact.norm()
    if not error < 2**-8:
        raise SystemExit(f"{weights.format} by {len(x)} rows has a relative error of {error:.1e}")


def ours(x: Any, weights: list[gemmux.Weights], precision: str = "accurate") -> list[Call]:
    is_narrow = isinstance(x, torch.Tensor) and x.element_size() == 2
    dtype, shape = x.dtype if is_narrow else torch.float32, (len(x), len(weights[0]))
    out = torch.full(shape, float("nan"), device="cuda", dtype=dtype)
    calls = [partial(gemmux.matmul, x, w.T, out, precision=precision) for w in weights]
    check(x, weights[0], calls[0]())
    return calls


def comparisons(
    x: torch.Tensor, weights: dict[str, list[gemmux.Weights]]
) -> tuple[dict[str, list[Call]], list[tuple[str, str]]]:
    """The calls of each side, and the pairs of ours and a peer's to compare."""
    n, pairs = len(next(iter(weights.values()))[0]), [(name, "cuBLAS") for name in weights]
    sides = {"cuBLAS": cublas(x, n)} | {name: ours(x, w) for name, w in weights.items()}
    if "gptq4" in weights and len(x) <= TINYGEMM_ROWS:
        sides["tinygemm"] = tinygemm(x, n)
        pairs.append(("gptq4", "tinygemm"))
    if "fp8" in weights:
        codes = x.to(torch.float8_e4m3fn)
        sides["_scaled_mm"] = scaled_mm(x, n)
        sides["fp8 by fp8"] = ours(codes, weights["fp8"])
        sides["fp8 by fp8, fast"] = ours(codes, weights["fp8"], "fast")
        pairs += [(name, "_scaled_mm") for name in ("fp8", "fp8 by fp8", "fp8 by fp8, fast")]
    # PyTorch's kernel needs more than 16 rows.
    if "int8" in weights and len(x) > 16:
        codes = (x * 30).clamp(-127, 127).to(torch.int8)
        sides["_int_mm"] = int_mm(x, n)
        sides["int8 by int8"] = ours(gemmux.pack(codes, scales=1 / 30), weights["int8"])
        pairs += [(name, "_int_mm") for name in ("int8", "int8 by int8")]
    return sides, pairs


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
    parser.add_argument("--formats", default="gptq4,q4_0,q4_k,q6_k,fp8,int8,bf16_12")
    parser.add_argument("--rows", default="1,4,16,64,1024,4096")
    parser.add_argument("--layers", default=LAYERS)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    options = parser.parse_args()
    dtype, ratios = getattr(torch, options.dtype), defaultdict(list)
    layers = [tuple(map(int, layer.split("x"))) for layer in options.layers.split(",")]
    for (n, k), on_host in packed(layers, options.formats.split(",")).items():
        weights = {name: copies(partial(w.to, "cuda:0"), w.nbytes) for name, w in on_host.items()}
        for rows in map(int, options.rows.split(",")):
            x = torch.randn(rows, k, device="cuda", dtype=dtype)
            sides, pairs = comparisons(x, weights)
            times = in_turn(sides, rows)
            print(f"{rows}x{n}x{k}, us:", "; ".join(f"{it} {times[it]:.1f}" for it in times))
            for name, peer in pairs:
                ratios[f"{name} over {peer}", rows].append(times[peer] / times[name])
            rates = {name: w[0].nbytes / times[name] for name, w in weights.items()}
            for name, plain in itertools.product(("q4_k", "q6_k"), ("gptq4", "q4_0")):
                if name in rates and plain in rates:
                    ratios[f"{name}'s bytes/s over {plain}'s", rows].append(
                        rates[name] / rates[plain]
                    )
    print("\nThe geometric mean, the median and the worst over the layers:")
    for (name, rows), values in sorted(ratios.items()):
        figures = statistics.geometric_mean(values), statistics.median(values), min(values)
        print(f"{name}, {rows} rows:", ", ".join(f"{it:.2f}x" for it in figures))


if __name__ == "__main__":
    main()
