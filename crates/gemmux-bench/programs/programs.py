"""Ordinary programs, which know nothing of gemmux.

Each sets itself up and returns its step, and a step returns numbers that sum up its result. Run with
a program's name, this file times one step for each line on stdin, and answers with a line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

Step = Callable[[], Any]
PROGRAMS: dict[str, dict[str, Callable[[], Step]]] = {"gpu": {}, "host": {}, "cpu": {}}


def program(suite: str) -> Callable[[Callable[[], Step]], Callable[[], Step]]:
    return lambda set_up: PROGRAMS[suite].setdefault(set_up.__name__.replace("_", "-"), set_up)


def seeded_torch() -> Any:
    import torch

    torch.manual_seed(0)
    torch.set_default_device("cuda")
    return torch


def training(model: Any, inputs: dict[str, Any], autocast: bool = False) -> Step:
    """A step as transformers' Trainer takes it: clipped gradients, and fused AdamW."""
    import torch

    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> Any:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return [loss.item(), norm.item()]

    return step


def gpt2(autocast: bool) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    tokens = seeded_torch().randint(50257, (8, 1024))
    return training(
        GPT2LMHeadModel(GPT2Config()), {"input_ids": tokens, "labels": tokens}, autocast
    )


@program("gpu")
def gpt2_training() -> Step:
    return gpt2(autocast=False)


@program("gpu")
def gpt2_training_bf16() -> Step:
    return gpt2(autocast=True)


@program("gpu")
def vit_training() -> Step:
    from transformers import ViTConfig, ViTForImageClassification

    torch = seeded_torch()
    inputs = {"pixel_values": torch.randn(64, 3, 224, 224), "labels": torch.randint(1000, (64,))}
    return training(ViTForImageClassification(ViTConfig(num_labels=1000)), inputs)


@program("gpu")
def bert_embeddings() -> Step:
    from transformers import BertConfig, BertModel

    torch = seeded_torch()
    model, tokens = BertModel(BertConfig()).eval(), torch.randint(30522, (64, 256))
    return torch.no_grad()(lambda: model(tokens).last_hidden_state.mean(1)[0].tolist())


@program("gpu")
def neighbours_torch() -> Step:
    queries, points = seeded_torch().randn(2, 30000, 768)
    return lambda: (queries @ points.T).max(1).values[:64].tolist()


@program("gpu")
def neighbours_cupy() -> Step:
    import cupy

    queries, points = cupy.random.default_rng(0).standard_normal((2, 30000, 768), cupy.float32)
    return lambda: (queries @ points.T).max(1)[:64].tolist()


def llama() -> tuple[Any, Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch = seeded_torch()
    return torch, LlamaForCausalLM(LlamaConfig(num_hidden_layers=4)).bfloat16().eval()


@program("gpu")
def llama_prefill() -> Step:
    torch, model = llama()
    tokens = torch.randint(32000, (1, 2048))
    return torch.no_grad()(lambda: model(tokens).logits[0, -1, :64].tolist())


@program("gpu")
def llama_decoding() -> Step:
    torch, model = llama()
    prompt = torch.randint(32000, (1, 16))
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    return lambda: model.generate(prompt, **options)[0].tolist()


@program("gpu")
def small_network_training() -> Step:
    torch = seeded_torch()
    layers = [torch.nn.Linear(784, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)]
    model, x, y = torch.nn.Sequential(*layers), torch.randn(512, 784), torch.randint(10, (512,))
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> Any:
        for _ in range(50):
            loss = torch.nn.functional.cross_entropy(model(x), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return [loss.item()]

    return step


QUBITS = 26


@program("gpu")
def state_vector_torch() -> Step:
    """Layers of fused gates on 8 neighbouring qubits each, which overlap by 2."""
    torch = seeded_torch()
    gates = [torch.from_numpy(unitary(8, seed)).cuda() for seed in range(4)]

    def step() -> Any:
        state = torch.zeros(2**QUBITS, dtype=torch.complex64)
        state[0] = 1
        for _ in range(3):
            state = state.view(-1, 256) @ gates[0].T
            for gate, lowest in zip(gates[1:], range(6, QUBITS, 6), strict=False):
                state = gate @ state.view(-1, 256, 2**lowest)
        return torch.view_as_real(state.view(-1)[:64]).flatten().tolist()

    return step


@program("gpu")
def state_vector_cupy() -> Step:
    """Each gate acts on the 10 highest qubits, which then become the lowest."""
    import cupy

    gates = [cupy.asarray(unitary(10, seed)) for seed in range(6)]

    def step() -> Any:
        state = cupy.zeros(2**QUBITS, cupy.complex64)
        state[0] = 1
        for gate in gates:
            state = state.reshape(1024, -1).T @ gate.T
        return state.ravel()[:64].view(cupy.float32).tolist()

    return step


def unitary(qubits: int, seed: int) -> Any:
    import numpy as np

    real, imaginary = np.random.default_rng(seed).standard_normal((2, 2**qubits, 2**qubits))
    return np.linalg.qr(real + 1j * imaginary)[0].astype(np.complex64)


def normal(*shape: int, dtype: str = "float64") -> Any:
    import numpy as np

    return np.random.default_rng(shape).standard_normal(shape, np.dtype(dtype).type)


def numpy_square(size: int, dtype: str) -> Step:
    a, b = normal(2, size, size, dtype=dtype)
    return lambda: (a @ b)[-1, :64].tolist()


for size in (4096, 8192):
    for dtype in ("float32", "float64"):
        PROGRAMS["host"][f"numpy-{size}-{dtype}"] = partial(numpy_square, size, dtype)


@program("cpu")
def large_products() -> Step:
    return numpy_square(1500, "float64")


@program("cpu")
def kalman_filter() -> Step:
    import numpy as np

    move, see, seen = np.eye(6) + 0.01 * normal(6, 6), normal(3, 6), normal(3000, 3)

    def step() -> Any:
        state, spread = np.zeros(6), np.eye(6)
        for reading in seen:
            state, spread = move @ state, move @ spread @ move.T + 0.01 * np.eye(6)
            gain = spread @ see.T @ np.linalg.inv(see @ spread @ see.T + np.eye(3))
            state, spread = state + gain @ (reading - see @ state), spread - gain @ see @ spread
        return state.tolist()

    return step


@program("cpu")
def network_inference() -> Step:
    import numpy as np

    weights, x = normal(6, 2048, 2048, dtype="float32") / 32, normal(8, 2048, dtype="float32")

    def step() -> Any:
        hidden = x
        for weight in [*weights] * 3:
            hidden = np.maximum(hidden @ weight.T, 0)
        return hidden[0].tolist()

    return step


@program("cpu")
def rotating_points() -> Step:
    import numpy as np

    points, turn = normal(500000, 3), np.linalg.qr(normal(3, 3))[0]

    def step() -> Any:
        moved = points
        for _ in range(20):
            moved = moved @ turn
        return moved[-1].tolist()

    return step


@program("cpu")
def stacked_matrices() -> Step:
    a, b = normal(2, 4000, 24, 24)
    return lambda: ((a @ b) @ a)[-1, -1].tolist()


@program("cpu")
def stacked_vectors() -> Step:
    turns, vectors = normal(500000, 3, 3), normal(500000, 3, 1)
    return lambda: (turns @ vectors)[-1, :, 0].tolist()


@program("cpu")
def scipy_eigenvalues() -> Step:
    from scipy.sparse.linalg import lobpcg

    data, start = normal(2000, 2000), normal(2000, 8)
    matrix = data @ data.T
    return lambda: lobpcg(matrix, start.copy(), maxiter=20, tol=1e-12)[0].tolist()


@program("cpu")
def scipy_factorisations() -> Step:
    import scipy.linalg

    a = normal(500, 500) / 25
    return lambda: scipy.linalg.solve(a, scipy.linalg.expm(a))[-1, :64].tolist()


@program("cpu")
def sklearn_kmeans() -> Step:
    from sklearn.cluster import KMeans

    x = normal(50000, 64)
    return lambda: [KMeans(32, init=x[:32], max_iter=15, tol=0).fit(x).inertia_]


@program("cpu")
def sklearn_pca() -> Step:
    from sklearn.decomposition import PCA

    x = normal(8000, 1000)
    return lambda: PCA(10, svd_solver="randomized", random_state=0).fit(x).singular_values_.tolist()


@program("cpu")
def sklearn_nmf() -> Step:
    from sklearn.decomposition import NMF

    x, model = abs(normal(3000, 1000)), NMF(12, init="random", random_state=0, max_iter=20, tol=0)
    return lambda: [model.fit(x).reconstruction_err_]


@program("cpu")
def sklearn_network() -> Step:
    from sklearn.neural_network import MLPRegressor

    x, model = normal(4000, 200), MLPRegressor(random_state=0, max_iter=5)
    return lambda: [model.fit(x, x[:, 0] * x[:, 1]).loss_]


def serve(name: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    step = next(suite[name] for suite in PROGRAMS.values() if name in suite)()
    print("null", file=answers, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        result = step()
        print(json.dumps([time.perf_counter() - start, result]), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
