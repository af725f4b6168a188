"""`gemmux run` on an NVIDIA GPU, with the real cuBLAS, PyTorch and CuPy.

GEMMUX=target/release/gemmux pytest -rsP crates/gemmux-preload/tests/test_on_gpu.py
"""

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec

import pytest
from launcher import GEMMUX, Outcome, execute, reported, scenario

CUBLAS = [f"routines {kind}" for kind in ("gemm", "gemv", "rk")]
CUBLAS += [f"lt {dtype}" for dtype in ("f16", "bf16", "f32", "f64", "c64")]
TORCH = [
    "compiled",
    *[
        f"products {dtype}"
        for dtype in ("half", "bfloat16", "float", "double", "cfloat", "cdouble")
    ],
    *[f"backward {precision}" for precision in ("f32", "tf32", "autocast")],
    *["streams_and_threads", "graphs", "data_loader", "workspace"],
]
CUPY = ["products", "streams", "graphs"]
BY_THE_RULES = "large_and_small"
PROGRAMS = {"gpu_torch": [*TORCH, BY_THE_RULES], "gpu_cublas": CUBLAS, "gpu_cupy": CUPY}
Runs = dict[tuple[str, str], Future[Outcome]]


def start(program: str, name: str) -> Outcome:
    # The references are BLAS calls, which must not go to the GPU under test.
    options = "--device cpu" if name == BY_THE_RULES else "--device cpu --take-all"
    limits = {"OMP_NUM_THREADS": 2, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    return reported(["timeout", "150", *scenario(program, *name.split())], options, **limits)


@pytest.fixture(scope="module")
def runs(request: pytest.FixtureRequest) -> Iterator[Runs]:
    """Starts the selected tests' programs at once, since most of their time goes to compiling."""
    devices = json.loads(execute([GEMMUX, "devices", "--json"]).succeeded().stdout)["devices"]
    if not any(device["name"].startswith("cuda") for device in devices):
        pytest.skip("there is no NVIDIA GPU")
    if not (find_spec("torch") and find_spec("cupy")):
        pytest.skip("PyTorch or CuPy is not installed")
    items = [item for item in request.session.items if "runs" in getattr(item, "fixturenames", ())]
    keys = [(item.callspec.params["program"], item.callspec.params["name"]) for item in items]
    with ThreadPoolExecutor(len(keys)) as pool:
        yield {key: pool.submit(start, *key) for key in keys}


@pytest.mark.parametrize(
    ("program", "name"), [(program, name) for program in PROGRAMS for name in PROGRAMS[program]]
)
def test_a_program(runs: Runs, program: str, name: str) -> None:
    outcome = runs[program, name].result().succeeded()
    print(outcome.stderr)
    if name == BY_THE_RULES:
        assert outcome.outcomes("cublas") == {"taken", "too small to gain"}
    else:
        assert outcome.outcomes("cublas") == {"taken"}
    if program == "gpu_cublas":
        assert outcome.calls() == json.loads(outcome.stdout)
