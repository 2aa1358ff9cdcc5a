"""Compile, without a GPU, the kernels that the engine would launch.

`python -m tests.cuda.compile_ptx OUTPUT_DIRECTORY CAPABILITY` writes their PTX. It is a
separate program because a process that uses Triton's interpreter can't compile kernels.
"""

import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from perceptron_xp._core.scaling import Scaling
from perceptron_xp._core.update_rule import UpdateRule
from perceptron_xp._core.weights import LinearModel, WeightState
from perceptron_xp._engines import cuda
from perceptron_xp._engines.base import Targets, TrainingBatch
from perceptron_xp._engines.cuda import launcher, prediction


class Problem(NamedTuple):
    """The properties of a problem that select kernel variants."""

    input_dtype: torch.dtype
    model_dtype: type
    n_features: int
    n_classes: int
    has_average_and_losses: bool = False
    has_margin_and_scaling: bool = False


PROBLEMS = [
    Problem(torch.float64, np.float64, 784, 10),
    Problem(torch.float32, np.float32, 2048, 1000),
    Problem(torch.uint8, np.float64, 5, 2, True),
    Problem(torch.bfloat16, np.float32, 16, 26, True),
    Problem(torch.float32, np.float32, 784, 10, True, True),
    Problem(torch.uint8, np.float64, 33, 100, True, True),
]


def collect_variants(problem):
    """Run the engine with launches stubbed out, and return each `KernelVariant`."""
    variants = []

    def record_variant(device, variant, bound_args):
        variants.append(variant)
        return lambda grid, leading_args: None

    dtype, n_features = problem.model_dtype, problem.n_features
    X = torch.zeros((4, n_features), dtype=problem.input_dtype)
    scaling = None
    if problem.has_margin_and_scaling:
        scaling = Scaling(np.arange(n_features), *np.ones((2, n_features), dtype))
    model = LinearModel(np.zeros((n_features + 1, problem.n_classes), dtype), scaling)
    batch = TrainingBatch(X, Targets(np.zeros(4, np.int32), np.ones(4, dtype)))
    rule = UpdateRule(margin=float(problem.has_margin_and_scaling))
    state = WeightState(model).with_averaging(problem.has_average_and_losses)
    losses = np.zeros((1, 4), dtype) if problem.has_average_and_losses else None
    with (
        mock.patch.object(launcher, "_create_launch_function", record_variant),
        mock.patch.object(prediction, "_raise_if_non_finite"),
    ):
        cuda.create_trainer(rule, batch, state).run_epochs(1, None, losses)
        cuda.predict(X, model)
        cuda.compute_scores(X, model)
        if problem.has_margin_and_scaling:
            row_indices = None if problem.n_classes < 32 else np.arange(4)
            sums = np.zeros((7, n_features))
            cuda.accumulate_moments(X, row_indices, model.dtype, sums)
            cuda.create_batch_engine(X, batch.targets.labels, model, 4)
    return variants


def main(output_directory, capability):
    for index, problem in enumerate(PROBLEMS):
        for variant in collect_variants(problem):
            ptx = variant.compile(int(capability)).asm["ptx"]
            path = Path(output_directory, f"{variant.kernel.__name__}.{index}.ptx")
            path.write_text(ptx)


if __name__ == "__main__":
    main(*sys.argv[1:])
