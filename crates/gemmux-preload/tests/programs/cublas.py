"""Calling cuBLAS and cuBLASLt through ctypes, with the values of NVIDIA's headers."""

import struct
from ctypes import CDLL, byref, c_int, c_int64, c_size_t, c_void_p, sizeof
from dataclasses import dataclass, field

DATA_TYPES = {"f32": 0, "f64": 1, "f16": 2, "i8": 3, "c64": 4, "c128": 5, "bf16": 14}
COMPUTE_TYPES = {"f16": 64, "f32": 68, "f64": 70, "c64": 68, "c128": 70}
EPILOGUES = {"none": 1, "relu": 2, "bias": 4, "relu_bias": 6, "gelu": 32, "gelu_bias": 36}
TRANSA, TRANSB, EPILOGUE, BIAS_POINTER, BIAS_BATCH_STRIDE = 3, 4, 7, 8, 10
ORDER, BATCH_COUNT, STRIDED_BATCH_OFFSET = 1, 5, 6


@dataclass(frozen=True)
class Routine:
    name: str
    input: str
    output: str
    scalar: str

    def is_one_real_product(self) -> bool:
        return "rk" not in self.name and not self.input.startswith("c")


def routines() -> list[Routine]:
    """Every routine that gemmux exports, with each combination of types that it takes."""
    mixed = [(half, output, "f32") for half in ("f16", "bf16") for output in (half, "f32")]
    single, double, half = [(name,) * 3 for name in ("f32", "f64", "f16")]
    c64, c128 = [(name,) * 3 for name in ("c64", "c128")]
    family = "?gemm_v2 ?gemmStridedBatched ?gemv_v2 ?gemvStridedBatched ?syrk_v2 ?syrkx"
    types = {
        **{
            family.replace("?", letter): [combination]
            for letter, combination in zip("SDCZ", [single, double, c64, c128], strict=True)
        },
        "Cherk_v2 Cherkx CgemmEx": [c64],
        "Zherk_v2 Zherkx": [c128],
        "Hgemm HgemmStridedBatched": [half],
        "SgemmEx": [single, *mixed],
        "GemmEx GemmStridedBatchedEx": [single, double, half, *mixed, c64, c128],
        "HSHgemvStridedBatched": [mixed[0]],
        "HSSgemvStridedBatched": [mixed[1]],
        "TSTgemvStridedBatched": [mixed[2]],
        "TSSgemvStridedBatched": [mixed[3]],
    }
    return [
        Routine(f"cublas{name}{suffix}", *combination)
        for names, combinations in types.items()
        for name in names.split()
        for suffix in ("", "_64")
        for combination in combinations
    ]


@dataclass
class Operand:
    address: int
    # A vector has its increment here.
    leading: int
    stride: int = 0


@dataclass
class Call:
    """A call to any routine. For `gemv`, op(A) has m rows and k columns, and n is 1.

    For `syrk` and `herk`, m is the side of C, and the second of `transposes` is the fill mode.
    """

    routine: Routine
    sizes: tuple[int, int, int]
    operands: list[Operand]
    transposes: tuple[int, int] = (0, 0)
    scalars: tuple[complex, complex] = (0.5, -2.0)
    batch: int = 1
    compute_type: int | None = None
    algorithm: int = -1

    def compute(self) -> int:
        usual = COMPUTE_TYPES[self.routine.scalar]
        return usual if self.compute_type is None else self.compute_type

    def packed_scalars(self) -> list[bytes]:
        """A routine that takes a real scalar reads only the first of each pair."""
        code = {"f16": "e", "f32": "f", "f64": "d", "c64": "f", "c128": "d"}[self.routine.scalar]
        return [struct.pack(code * 2, value.real, value.imag) for value in self.scalars]

    def arguments(self, handle: c_void_p) -> list:
        name, (m, n, k) = self.routine.name, self.sizes
        integer = c_int64 if name.endswith("_64") else c_int
        alpha, beta = self.packed_scalars()

        def operand(index: int, dtype: str) -> list:
            it = self.operands[index]
            data_type = [c_int(DATA_TYPES[dtype])] * ("Ex" in name)
            stride = [c_int64(it.stride)] * ("Batched" in name)
            return [c_void_p(it.address), *data_type, integer(it.leading), *stride]

        if "gemv" in name:
            stored = (k, m) if self.transposes[0] else (m, k)
            shape = [c_int(self.transposes[0]), *map(integer, stored)]
        elif "rk" in name:
            shape = [*map(c_int, self.transposes[::-1]), integer(m), integer(k)]
        else:
            shape = [*map(c_int, self.transposes), *map(integer, (m, n, k))]
        inputs = operand(0, self.routine.input)
        inputs += operand(1, self.routine.input) * ("rk_v2" not in name)
        batch = [integer(self.batch)] * ("Batched" in name)
        method = [c_int(self.compute()), c_int(self.algorithm)] * name.startswith("cublasGemm")
        output = operand(2, self.routine.output)
        return [handle, *shape, alpha, *inputs, beta, *output, *batch, *method]


@dataclass
class Matmul:
    """A call to `cublasLtMatmul`. Its `call` has the operands A, B, C and D."""

    call: Call
    # The attributes beyond those that the call implies, as ctypes values.
    attributes: dict = field(default_factory=dict)
    layout_attributes: dict = field(default_factory=dict)

    def arguments(self, lt: CDLL, stream: int, workspace: tuple[int, int] = (0, 0)) -> list:
        call, (m, n, k) = self.call, self.call.sizes
        scale_type = DATA_TYPES[call.routine.scalar]
        operation = created(lt.cublasLtMatmulDescCreate, call.compute(), scale_type)
        implied = {TRANSA: c_int(call.transposes[0]), TRANSB: c_int(call.transposes[1])}
        set_all(lt.cublasLtMatmulDescSetAttribute, operation, implied | self.attributes)

        def operand(index: int, dtype: str, shape: tuple[int, int], transposed: int = 0) -> list:
            it = call.operands[index]
            sizes = map(c_int64, [*(shape[::-1] if transposed else shape), it.leading])
            layout = created(lt.cublasLtMatrixLayoutCreate, DATA_TYPES[dtype], *sizes)
            batch = {BATCH_COUNT: c_int(call.batch), STRIDED_BATCH_OFFSET: c_int64(it.stride)}
            set_all(lt.cublasLtMatrixLayoutSetAttribute, layout, batch | self.layout_attributes)
            return [c_void_p(it.address), layout]

        a = operand(0, call.routine.input, (m, k), call.transposes[0])
        b = operand(1, call.routine.input, (k, n), call.transposes[1])
        c, d = [operand(index, call.routine.output, (m, n)) for index in (2, 3)]
        alpha, beta = call.packed_scalars()
        rest = [c_void_p(), c_void_p(workspace[0]), c_size_t(workspace[1]), c_void_p(stream)]
        return [created(lt.cublasLtCreate), operation, alpha, *a, *b, beta, *c, *d, *rest]


def created(create, *arguments: object) -> c_void_p:
    handle = c_void_p()
    status = create(byref(handle), *arguments)
    assert status == 0, f"{create.__name__} returned {status}"
    return handle


def set_all(setter, descriptor: c_void_p, attributes: dict) -> None:
    for attribute, value in attributes.items():
        status = setter(descriptor, attribute, byref(value), c_size_t(sizeof(value)))
        assert status == 0, f"attribute {attribute} gave {status}"


def loaded(name: str) -> CDLL:
    """A library that the process has loaded. Its own functions bypass any that are preloaded."""
    with open("/proc/self/maps") as maps:
        return CDLL(next(line.split(None, 5)[5].strip() for line in maps if f"/{name}.so" in line))
