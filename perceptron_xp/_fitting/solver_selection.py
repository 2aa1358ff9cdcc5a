"""Which solver a fit uses. The data's shape and the parameters alone decide."""

from .._config import TrainingConfig
from .._core import minibatch
from .._fitted_model import TrainingState
from .._utils.array_api import is_sparse
from .dataset import Dataset

_MIN_CLASSES = 32
"""With fewer, heavy-tailed features, which codes clip, have cost accuracy."""
_MIN_ROWS = 50_000
"""Fewer rows need more than two epochs."""
_MIN_ROWS_PER_FEATURE = 100
"""With fewer, the preconditioner costs as much as the rows do."""
_MIN_MULTIPLY_ADDS = 2**32
"""In scoring all rows once. With fewer, the fixed cost of a step dominates."""


def resolve_solver(
    dataset: Dataset, state: TrainingState, config: TrainingConfig
) -> str:
    """Return "sequential" or "minibatch".

    Raises
    ------
    ValueError
        If `config` requests the mini-batch solver, and that can't serve it.
    """
    if config.solver == "sequential":
        return "sequential"
    reason = _get_unsupported_reason(dataset, state, config)
    if config.solver == "minibatch":
        if reason:
            raise ValueError(f"solver='minibatch' {reason}. Use solver='auto'.")
        return "minibatch"
    # Only the sequential solver continues exactly, so that 10 + 10 epochs equal 20.
    if reason or config.warm_start:
        return "sequential"
    model = state.weights.model
    is_faster = _is_minibatch_faster(dataset.size, model.n_features, model.n_classes)
    return "minibatch" if is_faster else "sequential"


def _is_minibatch_faster(n_rows: int, n_features: int, n_classes: int) -> bool:
    """Return whether it is as fast as the sequential solver even on two cores."""
    return (
        n_classes >= _MIN_CLASSES
        and n_rows >= max(_MIN_ROWS, _MIN_ROWS_PER_FEATURE * n_features)
        and n_rows * n_features * n_classes >= _MIN_MULTIPLY_ADDS
    )


def _get_unsupported_reason(
    dataset: Dataset, state: TrainingState, config: TrainingConfig
) -> str | None:
    model = state.weights.model
    if not (config.margin and config.standardize and config.average):
        return "needs a margin above 0, standardize=True and average=True"
    if config.sampling == "cyclic":
        return "visits the rows in a random order, but shuffle is False"
    if config.update:
        return "can't call a custom update function"
    layer = state.hidden_layer
    has_passthrough = layer and layer.n_output_features > layer.n_quantized_features
    if has_passthrough or (not layer and is_sparse(dataset.matrix)):
        return "needs dense features, but X is sparse or has text or many categories"
    if (
        model.n_features > minibatch.MAX_FEATURES
        or model.n_classes > minibatch.MAX_CLASSES
    ):
        return (
            f"takes at most {minibatch.MAX_FEATURES:,} features and "
            f"{minibatch.MAX_CLASSES:,} classes, but the model has "
            f"{model.n_features:,} and {model.n_classes:,}"
        )
    return None
