"""Every cuBLAS routine and cuBLASLt epilogue, once through gemmux and once in NVIDIA's library.

PyTorch only holds the memory. The operands are small integers, so the results must be equal,
in the padding too. Each scenario prints how often it called each routine through gemmux.
"""

import json
import sys
from collections import Counter
from ctypes import CDLL, c_int, c_int64, c_void_p
from functools import partial

import cublas
import torch
from cublas import Call, Matmul, Operand, Routine

DTYPES = {"f16": torch.half, "bf16": torch.bfloat16, "f32": torch.float, "f64": torch.double}
DTYPES |= {"c64": torch.cfloat, "c128": torch.cdouble}
# It holds any operand below.
ELEMENTS = 1 << 18
PRELOADED = CDLL(None)
calls: Counter[str] = Counter()
failures: list[str] = []


def integers(dtype: str) -> torch.Tensor:
    real, imaginary = torch.randint(-2, 3, (2, ELEMENTS), device="cuda")
    return (real + 1j * imaginary if DTYPES[dtype].is_complex else real).to(DTYPES[dtype])


def compare(real: CDLL, call: Call, arguments, outputs: list[int], tolerance: float = 0) -> None:
    """Gives the operands at `outputs` a fresh copy of one array for each library."""
    name, old, results = call.routine.name, integers(call.routine.output), []
    for library in (PRELOADED, real):
        result = old.clone()
        for index in outputs:
            call.operands[index].address = result.data_ptr()
        status = getattr(library, name)(*arguments())
        if status != 0:
            failures.append(f"{'NVIDIA' if library is real else 'gemmux'} gave {status}: {call}")
        results.append(result.cdouble())
    calls[name] += 1
    ours, theirs = results
    error = ((ours - theirs).abs() / (1 + theirs.abs())).max().item()
    if not error <= tolerance or torch.equal(ours, old.cdouble()):
        failures.append(f"an error of {error}: {call}, {arguments}")


def routines(kind: str) -> None:
    real = cublas.loaded("libcublas")
    handle = cublas.created(real.cublasCreate_v2)
    assert real.cublasSetStream_v2(handle, c_void_p(torch.cuda.current_stream().cuda_stream)) == 0
    for routine in [it for it in cublas.routines() if kind in it.name.lower()]:
        a, b = integers(routine.input), integers(routine.input)
        batch = 3 if "Batched" in routine.name else 1
        if kind == "gemm":
            aligned = ((136, 200, 72), (2, 0), (80, 72, 144))
            ragged = ((67, 45, 59), (0, 1), (69, 47, 71))
        elif kind == "rk":
            aligned = ((136, 136, 72), (2 if "herk" in routine.name else 1, 0), (80, 72, 144))
            ragged = ((67, 67, 59), (0, 1), (69, 73, 71))
        else:
            aligned = ((136, 1, 72), (2, 0), (80, 1, 1))
            ragged = ((67, 1, 59), (0, 0), (69, 2, 3) if batch > 1 else (69, -2, -3))
        for sizes, transposes, leading in (aligned, ragged):
            addresses = [a.data_ptr(), b.data_ptr(), 0]
            operands = list(map(Operand, addresses, leading, [20_000, 24_000, 32_000]))
            scalars = (0.5 if "herk" in routine.name else 0.5 + 1j, -2 - 0.5j)
            call = Call(routine, sizes, operands, transposes, scalars, batch)
            compare(real, call, partial(call.arguments, handle), [2])


def lt(dtype: str) -> None:
    real, stream = cublas.loaded("libcublasLt"), torch.cuda.current_stream().cuda_stream
    routine = Routine("cublasLtMatmul", dtype, dtype, dtype if dtype in ("f64", "c64") else "f32")
    a, b, c, bias = [integers(dtype) for _ in range(4)]
    workspace = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")

    def check(attributes: dict, layout: dict, outputs: list[int], tolerance: float = 0, **changes):
        addresses = [a.data_ptr(), b.data_ptr(), c.data_ptr(), 0]
        operands = [Operand(address, 208, 48_000) for address in addresses]
        matmul = Matmul(
            Call(routine, (136, 200, 72), operands, (1, 0), **changes), attributes, layout
        )
        arguments = partial(matmul.arguments, real, stream, (workspace.data_ptr(), len(workspace)))
        compare(real, matmul.call, arguments, outputs, tolerance)

    check({}, {}, [2, 3], batch=3)
    check({}, {cublas.ORDER: c_int(1)}, [2, 3])
    check({}, {}, [3], scalars=(0.5, 1.0))
    if dtype in ("f64", "c64"):
        return
    with_bias = {cublas.BIAS_POINTER: c_void_p(bias.data_ptr())}
    for name, epilogue in cublas.EPILOGUES.items():
        attributes = {cublas.EPILOGUE: c_int(epilogue)} | (with_bias if "bias" in name else {})
        # NVIDIA's GELU uses the GPU's approximate tanh.
        tolerance = {"f32": 1e-3, "f16": 3e-3, "bf16": 2e-2}[dtype] if "gelu" in name else 0
        check(attributes, {}, [2, 3], tolerance)
    stride = {cublas.EPILOGUE: c_int(4), cublas.BIAS_BATCH_STRIDE: c_int64(144)}
    check(with_bias | stride, {}, [2, 3], batch=3, scalars=(1.0, 0.0))


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps(calls))
    sys.exit("\n".join(failures) or 0)
