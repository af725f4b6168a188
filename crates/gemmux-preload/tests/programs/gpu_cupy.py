"""CuPy programs, whose results are compared with f64 on the CPU."""

import sys
from ctypes import CDLL, c_void_p

import cublas
import cupy
import numpy

# An f32 product of this size needs a workspace.
SIDE = 1536
GENERATOR = numpy.random.default_rng(0)


def random(*shape: int, dtype: str = "float32") -> cupy.ndarray:
    real, imaginary = GENERATOR.standard_normal((2, *shape))
    return cupy.asarray((real + 1j * imaginary if "complex" in dtype else real).astype(dtype))


def check(result: cupy.ndarray, a: cupy.ndarray, b: cupy.ndarray) -> None:
    expected = a.get().astype(complex if a.dtype.kind == "c" else float) @ b.get()
    error = abs(result.get() - expected).max() / abs(expected).max()
    assert error <= {2: 3e-3, 4: 2e-5, 8: 1e-13}[result.real.itemsize], (error, result.dtype)


def products() -> None:
    for dtype in ("float16", "float32", "float64", "complex64", "complex128"):
        for shapes in [((1024, 512), (512, 768)), ((5, 301, 105), (5, 105, 203))]:
            a, b = [random(*shape, dtype=dtype) for shape in shapes]
            check(a @ b, a, b)


def streams() -> None:
    inputs, b = [random(SIDE, SIDE) for _ in range(12)], random(SIDE, SIDE)
    queues = [cupy.cuda.Stream(non_blocking=True) for _ in inputs]
    cupy.cuda.Device().synchronize()
    results = {}
    for _ in range(5):
        for index, stream in enumerate(queues):
            with stream:
                results[index] = inputs[index] @ b
    cupy.cuda.Device().synchronize()
    for index, a in enumerate(inputs):
        check(results[index], a, b)


def graphs() -> None:
    b = random(SIDE, SIDE)
    check(b @ b, b, b)
    real, captured = cublas.loaded("libcublas"), []
    handle = cublas.created(real.cublasCreate_v2)
    sgemm = cublas.Routine("cublasSgemm_v2", "f32", "f32", "f32")
    for _ in range(3):
        a, c, stream = random(SIDE, SIDE), random(SIDE, SIDE), cupy.cuda.Stream(non_blocking=True)
        # In cuBLAS's order, a row-major product has its operands swapped.
        operands = [cublas.Operand(array.data.ptr, SIDE) for array in (b, a, c)]
        call = cublas.Call(sgemm, (SIDE,) * 3, operands, scalars=(1.0, 0.0))
        assert real.cublasSetStream_v2(handle, c_void_p(stream.ptr)) == 0
        cupy.cuda.Device().synchronize()
        # CuPy refuses to call cuBLAS during a capture, so the program does that itself.
        stream.begin_capture()
        assert CDLL(None).cublasSgemm_v2(*call.arguments(handle)) == 0
        captured.append((stream.end_capture(), stream, a, c))
    for _ in range(20):
        for graph, stream, _, _ in captured:
            graph.launch(stream)
        eager = b @ b
    cupy.cuda.Device().synchronize()
    check(eager, b, b)
    for _, _, a, c in captured:
        check(c, a, b)
    # Destroying the graphs frees their workspaces, which must not disturb later work.
    del captured, graph
    check(b @ b, b, b)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
