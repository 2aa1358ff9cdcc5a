"""Train with a user-defined `update` function, which receives arrays of X's library."""

import numpy as np

from ..._core.reference import compute_reference_scores
from ..._core.update_rule import UpdateRule
from ..._core.weights import LinearModel, WeightState, check_finite_weights
from ..._utils.array_api import (
    HostArray,
    get_array_context,
    iter_row_blocks,
    take_rows,
    to_dense_host,
    to_host,
)
from ..base import EpochTrainer, TrainingBatch


class CustomUpdateTrainer(EpochTrainer):
    """A `Trainer` that uses only reference scores, as an update can change any weight.

    It scores a window of rows at once. The window grows while it contains no mistake.
    """

    def __init__(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> None:
        self.rule, self.batch, self.context = rule, batch, get_array_context(batch.X)
        self.parameters = initial_state.model.parameters
        self.scaling = initial_state.model.scaling
        self.average_offset = initial_state.average_offset
        self.n_visits = initial_state.n_visits

    def get_state(self) -> WeightState:
        return WeightState(
            LinearModel(self.parameters, self.scaling),
            self.average_offset,
            self.n_visits,
        )

    def run_epoch(self, row_indices: HostArray | None, losses: HostArray | None) -> int:
        targets, n_mistakes, window_size = self.batch.targets, 0, 1
        epoch_size = targets.size if row_indices is None else len(row_indices)
        for span in iter_row_blocks(epoch_size, self.parameters.size):
            indices = span if row_indices is None else row_indices[span]
            X = to_dense_host(take_rows(self.batch.X, indices)).astype(
                self.parameters.dtype
            )
            X = X if self.scaling is None else self.scaling.transform_rows(X)
            labels = targets.labels[indices]
            step_sizes = targets.get_step_sizes(indices)
            row = 0
            while row < len(X):
                window = slice(row, row + window_size)
                n_correct, predicted, score = self._find_first_mistake(
                    X[window], labels[window]
                )
                row, window_size = row + n_correct, 2 * n_correct + 1
                if predicted is not None:
                    classes = [predicted, int(labels[row])]
                    self._apply_update(
                        X[row], classes, float(step_sizes[row]), self.n_visits + row
                    )
                    if losses is not None:
                        losses[span.start + row] = score
                    row, n_mistakes = row + 1, n_mistakes + 1
            self.n_visits += len(X)
        return n_mistakes

    def _find_first_mistake(
        self, X: HostArray, labels: HostArray
    ) -> tuple[int, int | None, float]:
        """Return its row, predicted class and score, or `(len(X), None, 0.0)`."""
        scores = compute_reference_scores(np, X, self.parameters)
        scores[np.arange(len(X)), labels] -= scores.dtype.type(self.rule.margin)
        predicted = scores.argmax(axis=1)
        if self.rule.tie_is_mistake:
            predicted = np.where(scores[:, 0] == scores[:, 1], 1 - labels, predicted)
        row = int(np.append(predicted != labels, True).argmax())
        check_finite_weights(scores[: row + 1])
        if row == len(X):
            return row, None, 0.0
        return row, int(predicted[row]), scores[row, predicted[row]]

    def _apply_update(
        self, x: HostArray, classes: list[int], step_size: float, visit: int
    ) -> None:
        """Call the user's function for one mistake. `classes` is [predicted, label].

        The function sees the classes in sorted order, as in `classes_`.
        """
        assert self.rule.update is not None
        (update, class_order), parameters = self.rule.update, self.parameters
        if not class_order.is_sorted:
            parameters = class_order.to_sorted_order(parameters)
            classes = class_order.ranks[classes].tolist()
        # Pass copies, so that the function may modify them in place.
        args = [
            self.context.to_device(array.copy())
            for array in (parameters[:-1], parameters[-1], x)
        ]
        result = update(args[0], args[1], args[2], classes[0], classes[1], step_size)
        expected_shapes = [parameters[:-1].shape, parameters[-1].shape]
        arrays = result if isinstance(result, tuple | list) else [result]
        shapes = [tuple(getattr(array, "shape", ())) for array in arrays]
        if shapes != expected_shapes:
            raise ValueError(
                f"update must return (weights, biases) with shapes {expected_shapes}, "
                f"but it returned a {type(result).__name__} with shapes {shapes}."
            )
        biases = to_host(result[1]) if self.rule.fit_intercept else parameters[-1]
        parameters = np.vstack([to_host(result[0]), biases]).astype(
            parameters.dtype, copy=False
        )
        parameters = (
            parameters
            if class_order.is_sorted
            else parameters.take(class_order.ranks, axis=1)
        )
        if self.average_offset is not None:
            self.average_offset = self.average_offset + visit * (
                parameters.astype(np.float64) - self.parameters
            )
        self.parameters = parameters
