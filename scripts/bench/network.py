"""The `Network` benchmark: `forward` and `gradients` against PyTorch, with the same weights."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from scripts.bench.compare import print_table, run_best_of_rounds
from scripts.bench.measure import run_in_subprocess
from scripts.bench.predict import time_call

WIDTHS = [(16, 64, 64, 2), (784, 40, 10), (784, 256, 128, 10)]
ROW_COUNTS = (1, 20, 128, 1000)

type Calls = tuple[Callable[[], Any], Callable[[], Any]]  # forward and gradients


def run_network(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for widths, dtype in product(WIDTHS, ("float32", "float64")):
        print(f"\nMicroseconds for {'-'.join(map(str, widths))} in {dtype}, by rows", flush=True)
        run = partial(run_in_subprocess, _time_contender, widths, dtype)
        best = run_best_of_rounds(CONTENDERS, run, lambda times: sum(times.values()), arguments)
        print_table(
            {
                name: {case: f"{1e6 * seconds:,.0f}" for case, seconds in times.items()}
                for name, times in best.items()
            }
        )
        yield {"widths": widths, "dtype": dtype, "contenders": best}


def _time_contender(widths: tuple[int, ...], dtype: str, name: str) -> dict[str, float]:
    import ann

    network = ann.Network(widths, "relu", loss="cross-entropy")
    rng, times = np.random.default_rng(0), {}
    for row_count in ROW_COUNTS:
        x = rng.normal(size=(row_count, widths[0])).astype(dtype)
        targets = np.eye(widths[-1], dtype=dtype)[rng.integers(widths[-1], size=row_count)]
        forward, gradients = CONTENDERS[name](network, x, targets)
        np.testing.assert_allclose(forward(), network.forward(x), atol=1e-4)
        times[f"forward {row_count}"] = time_call(forward)
        times[f"gradients {row_count}"] = time_call(gradients)
    return times


def _bind_ann_calls(network: Any, x: Any, targets: Any) -> Calls:
    return partial(network.forward, x), partial(network.gradients, x, targets)


def _bind_pytorch_calls(network: Any, x: Any, targets: Any) -> Calls:
    import torch

    x, targets = torch.tensor(x), torch.tensor(targets)
    modules = []
    for weights, biases in zip(network.weights, network.biases, strict=True):
        linear = torch.nn.Linear(*weights.shape, dtype=x.dtype)
        linear.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(biases)})
        modules += [linear, torch.nn.ReLU()]
    model = torch.nn.Sequential(*modules[:-1])
    parameters = list(model.parameters())

    def compute_outputs() -> Any:
        with torch.inference_mode():
            return model(x).softmax(1)

    def compute_gradients() -> Any:
        return torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), targets), parameters)

    return compute_outputs, compute_gradients


CONTENDERS = {"ann": _bind_ann_calls, "PyTorch": _bind_pytorch_calls}
