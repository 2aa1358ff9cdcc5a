"""The `cuda` engine: Triton kernels for CuPy arrays and PyTorch CUDA tensors.

This module implements the `Engine` protocol. `training`, `prediction` and `moments`
import Triton, so they are imported on first use, after `get_unsupported_reason` has
returned None. A failure to import, compile or load a kernel raises `KernelError`.
"""

from functools import cache
from importlib import import_module
from typing import Any, cast

from ..._core.update_rule import UpdateRule
from ..._core.weights import LinearModel, WeightState
from ..._utils.array_api import Array, DType, HostArray
from ..base import BatchEngine, KernelError, Trainer, TrainingBatch
from .support import get_setup_problem, get_unsupported_reason, is_host_faster

__all__ = [
    "accumulate_moments",
    "compute_scores",
    "create_batch_engine",
    "create_trainer",
    "get_setup_problem",
    "get_unsupported_reason",
    "is_host_faster",
    "predict",
]


def create_trainer(
    rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
) -> Trainer:
    """Return a trainer that holds a copy of `initial_state` on the GPU of `batch.X`."""
    return cast(
        Trainer,
        _import_kernel_module("training").BlockTrainer(rule, batch, initial_state),
    )


def create_batch_engine(
    X: Array, labels: HostArray, model: LinearModel, batch_size: int
) -> BatchEngine:
    """Return the mini-batch kernels for `X`, compiled and loaded."""
    module = _import_kernel_module("minibatch")
    return cast(BatchEngine, module.CudaBatchEngine(X, labels, model, batch_size))


def accumulate_moments(
    X: Array, row_indices: HostArray | None, dtype: DType, sums: HostArray
) -> None:
    """Add the rows at `row_indices` (all, if None), cast to `dtype`, to `sums`."""
    _import_kernel_module("moments").accumulate_moments(X, row_indices, dtype, sums)


def predict(X: Array, model: LinearModel) -> Array:
    """Return each row's class index, as an int64 array on the GPU of `X`."""
    return _import_kernel_module("prediction").predict(X, model)


def compute_scores(X: Array, model: LinearModel) -> Array:
    """Return the (n_rows, n_classes) reference scores, on the GPU of `X`."""
    return _import_kernel_module("prediction").compute_scores(X, model)


@cache
def _import_kernel_module(name: str) -> Any:
    try:
        return import_module(f".{name}", __name__)
    except Exception as error:  # `triton.jit` reads each kernel's source on import
        raise KernelError(f"Triton can't load the kernels: {error}") from error
