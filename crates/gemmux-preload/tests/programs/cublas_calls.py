"""Programs that call the stand-in cuBLAS, and check what reaches it or the driver."""

import struct
import sys
from ctypes import c_int, c_int64, c_void_p
from dataclasses import replace
from itertools import filterfalse, product

import cublas
from cublas import Call, Matmul, Routine
from stand_in_gpu import (
    LT,
    SGEMM,
    Cublas,
    Launch,
    operands,
    square,
    workspace_of,
)

BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}
GEMM_EX = replace(SGEMM, name="cublasGemmEx")
BIAS = 9 << 36


def small(routine: Routine, transposes: tuple[int, int] = (0, 0)) -> Call:
    """A call that one launch serves, with no two sizes or strides alike."""
    batch = 3 if "Batched" in routine.name or routine.name == LT.name else 1
    if "gemv" in routine.name:
        steps = (-2, -3) if batch == 1 and transposes[0] else (2, 3)
        return Call(routine, (5, 1, 7), operands(11, *steps), transposes, batch=batch)
    call = Call(routine, (5, 3, 7), operands(11, 13, 17), transposes, batch=batch)
    # The C and D of cuBLASLt are one array.
    return replace(call, operands=[*call.operands, call.operands[2]])


def every_call() -> list[Call | Matmul]:
    return [*map(small, cublas.routines()), Matmul(small(LT))]


def wanted_terms(call: Call, is_row_major: bool = False) -> set:
    """The addresses in each multiply-add, as cuBLAS's documentation defines them."""
    (m, n, k), (a, b, *_, c) = call.sizes, call.operands
    inputs, outputs = BYTES[call.routine.input], BYTES[call.routine.output]

    def matrix(it, size: int, batch: int, row: int, col: int, transposed: int = 0) -> int:
        row, col = (col, row) if bool(transposed) != is_row_major else (row, col)
        return it.address + size * (batch * it.stride + row + col * it.leading)

    def vector(it, size: int, batch: int, index: int, length: int) -> int:
        index -= (length - 1) * (it.leading < 0)
        return it.address + size * (batch * it.stride + index * it.leading)

    terms = set()
    for batch, i, j, depth in product(*map(range, (call.batch, m, n, k))):
        left = matrix(a, inputs, batch, i, depth, call.transposes[0])
        if "gemv" in call.routine.name:
            right, result = vector(b, inputs, batch, depth, k), vector(c, outputs, batch, i, m)
        else:
            right = matrix(b, inputs, batch, depth, j, call.transposes[1])
            result = matrix(c, outputs, batch, i, j)
        terms.add((result, frozenset((left, right))))
    return terms


def element(launch: Launch, slot: int, batch: int, row: int, col: int) -> int:
    address, row_bytes, col_bytes, inner, outer, _ = launch.arrays[slot]
    return address + row * row_bytes + col * col_bytes + batch * (inner or outer)


def check(launch: Launch, call: Call, is_row_major: bool = False) -> None:
    """The launch may be of the transposed product, so only its terms are compared."""
    terms = set()
    for batch, i, j, depth in product(*map(range, (call.batch, *launch.sizes))):
        inputs = element(launch, 0, batch, i, depth), element(launch, 1, batch, j, depth)
        terms.add((element(launch, 2, batch, i, j), frozenset(inputs)))
    assert terms == wanted_terms(call, is_row_major), (call, launch.arrays, launch.sizes)
    code = "d" if call.routine.input == "f64" else "f"
    bits = [int.from_bytes(struct.pack(code, it), "little") for it in call.scalars]
    assert list(launch.scalar_bits) == bits, call


def added(launch: Launch, batch: int) -> dict[int, int]:
    """The address of the bias for each address in C."""
    indices = product(*map(range, (batch, *launch.sizes[:2])))
    return {element(launch, 2, *at): element(launch, 3, *at) for at in indices}


def taken() -> None:
    handles = [Cublas(12, stream=0), Cublas(13)]
    for routine in filter(Routine.is_one_real_product, cublas.routines()):
        for handle, transposes in zip(handles, [(0, 2), (1, 0)], strict=True):
            call = small(routine, transposes)
            [launch] = handle.launches(call)
            check(launch, call)
    # These take several launches, so only a GPU's results can show that they are right.
    for routine in filterfalse(Routine.is_one_real_product, cublas.routines()):
        modes = [(0, 1), (1 if "syrk" in routine.name else 2, 0)]
        assert all(map(Cublas.launches, handles, [small(routine, it) for it in modes]))
    for handle, order, transposes in product(handles, (0, 1), [(0, 1), (1, 0)]):
        call = small(LT, transposes)
        [launch] = handle.launches(Matmul(call, {}, {cublas.ORDER: c_int(order)}))
        check(launch, call, is_row_major=order == 1)


def epilogues() -> None:
    handle, call, kernels = Cublas(), small(LT), set()
    c, d = call.operands[2], replace(call.operands[3], address=4 << 36)
    indices = list(product(range(3), range(5), range(3)))

    def place(it, batch: int, i: int, j: int) -> int:
        return it.address + 4 * (batch * it.stride + i + j * it.leading)

    bias = {cublas.BIAS_POINTER: c_void_p(BIAS), cublas.BIAS_BATCH_STRIDE: c_int64(8)}
    for name, epilogue in cublas.EPILOGUES.items():
        [launch] = handle.launches(Matmul(call, bias | {cublas.EPILOGUE: c_int(epilogue)}))
        check(launch, call)
        kernels.add(launch.ptx)
        wanted = {
            place(c, *at): (BIAS + 4 * (8 * at[0] + at[1])) * ("bias" in name) for at in indices
        }
        assert added(launch, 3) == wanted, name
    assert len(kernels) == len(cublas.EPILOGUES)

    # A separate C is added without being written.
    call = replace(call, operands=[*call.operands[:3], d], scalars=(0.5, 1.0))
    [launch] = handle.launches(Matmul(call))
    check(launch, replace(call, scalars=(0.5, 0.0)))
    assert added(launch, 3) == {place(d, *at): place(c, *at) for at in indices}


def accuracy(relation: str) -> None:
    """`relation` says which of strict, accurate and fast calls have the same kernels."""

    def kernels(math_mode: int, compute_type: int = 68) -> tuple[str, ...]:
        call = replace(square(2048, GEMM_EX), compute_type=compute_type)
        return tuple(launch.ptx for launch in Cublas().set("MathMode", math_mode).launches(call))

    [strict] = {kernels(2), kernels(2 | 16), kernels(0, 69), kernels(3, 69), kernels(2, 77)}
    [accurate] = {kernels(0), kernels(16), kernels(0, cublas.DATA_TYPES["f32"])}
    [fast] = {kernels(1), kernels(3), kernels(0, 74), kernels(0, 75), kernels(0, 77)}
    assert not any("mma" in ptx for ptx in strict)
    found = f"strict{'<='[strict == accurate]}accurate{'<='[accurate == fast]}fast"
    assert found == relation, found


def by_the_rules() -> None:
    handle = Cublas()
    handle.takes(square(4096))
    handle.takes(square(2))


def complex_by_the_rules() -> None:
    """CuPy's call is taken for complex64, unless it allows TF32."""
    c64, c128 = (square(4096, Routine(GEMM_EX.name, *[name] * 3)) for name in ("c64", "c128"))
    Cublas().passes_on(c128, replace(c64, compute_type=77))
    Cublas().set("MathMode", 3).passes_on(c64)
    Cublas().takes(
        replace(c64, scalars=(1, 0), compute_type=cublas.DATA_TYPES["c64"], algorithm=99)
    )


def changed(**changes: object) -> list[Call | Matmul]:
    calls = [replace(small(routine), **changes) for routine in cublas.routines()]
    return [*calls, Matmul(replace(small(LT), **changes))]


def with_attributes(*attributes: dict) -> list[Matmul]:
    return [Matmul(small(LT), it) for it in attributes]


def device_scalars() -> None:
    for version in (12, 13):
        Cublas(version).set("PointerMode_v2", 1).passes_on(*every_call()[:-1])
        Cublas(version).passes_on(*with_attributes(*[{2: c_int(mode)} for mode in range(1, 5)]))


def options() -> None:
    for name, value in [("SmCountTarget", 100), ("MathMode", 4), ("MathMode", 8)]:
        Cublas().set(name, value).passes_on(*every_call()[:-1])
    Cublas().passes_on(replace(small(GEMM_EX), algorithm=999))
    numbers = [{5: c_int(1)}, {6: c_int(0)}, {15: c_int(100)}]
    for version, pointers in [(12, (17, 18, 19, 20, 21, 29, 30)), (13, (17, 18, 19, 20, 21, 36))]:
        Cublas(version).passes_on(
            *with_attributes(*numbers, *[{it: c_void_p(BIAS)} for it in pointers])
        )


def types() -> None:
    combinations = [
        ("i8", "f32"),
        ("c128", "c128"),
        ("c64", "f32"),
        ("f32", "f16"),
        ("f16", "bf16"),
        ("f64", "f64"),
    ]
    for name in (GEMM_EX.name, "cublasGemmStridedBatchedEx_64", LT.name):
        calls = [small(Routine(name, *pair, "f32")) for pair in combinations]
        calls += [
            replace(small(replace(LT, name=name)), compute_type=it) for it in (64, 72, 78, 79)
        ]
        Cublas().passes_on(*(map(Matmul, calls) if name == LT.name else calls))
    for name, dtype in [("cublasSgemmEx", "c64"), ("cublasCgemmEx", "f32")]:
        Cublas().passes_on(small(Routine(name, dtype, dtype, dtype)))
    half_bias = {cublas.EPILOGUE: c_int(4), cublas.BIAS_POINTER: c_void_p(BIAS), 26: c_int(2)}
    Cublas().passes_on(*with_attributes(half_bias, {1: c_int(1)}))


def other_epilogues() -> None:
    others = (0, 130, 134, 136, 152, 160, 164, 192, 208, 256, 512)
    Cublas().passes_on(*with_attributes(*[{cublas.EPILOGUE: c_int(it)} for it in others]))
    Cublas().passes_on(Matmul(small(LT), {cublas.EPILOGUE: c_int(2)}, {cublas.ORDER: c_int(1)}))
    Cublas().passes_on(Matmul(replace(small(LT), operands=operands(11, 13, 17, 17))))


def layouts() -> None:
    tiled, pointer_arrays = {cublas.ORDER: c_int(2)}, {8: c_int(1)}
    Cublas().passes_on(*[Matmul(small(LT), {}, it) for it in (tiled, pointer_arrays)])


def illegal() -> None:
    handle = Cublas()
    null = [replace(it, address=0) for it in small(LT).operands]
    handle.passes_on(*changed(sizes=(-1, 3, 7)), *changed(transposes=(3, 0)))
    handle.passes_on(*changed(operands=operands(4, 13, 17, 17)), *changed(operands=null))
    handle.passes_on(*[replace(it, batch=-1) for it in every_call()[:-1] if it.batch > 1])
    handle.passes_on(*with_attributes({cublas.EPILOGUE: c_int(4)}))
    for name, modes in [("Csyrk_v2", (2, 0)), ("Cherk_v2", (1, 0)), ("Cherkx", (0, 2))]:
        handle.passes_on(small(Routine(f"cublas{name}", *["c64"] * 3), modes))
    for handle.handle in (c_void_p(), Cublas(12).handle):
        handle.passes_on(*every_call()[:-1])


def nothing_to_multiply() -> None:
    Cublas().passes_on(*changed(scalars=(0.0, 1.0)), *changed(sizes=(0, 3, 7))[:-1])


def overlap() -> None:
    a, b = operands(11, 13)
    Cublas().passes_on(*changed(operands=[a, b, a, a]))


def foreign_context() -> None:
    Cublas(stream=0xF0).passes_on(*every_call())


def short_of_memory() -> None:
    assert not any(map(workspace_of, Cublas().launches(square(2048))))


def large() -> None:
    call = square(4096)
    in_place = replace(call, routine=LT, operands=[*call.operands, call.operands[2]])
    Cublas().passes_on(call, call, Matmul(in_place))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
