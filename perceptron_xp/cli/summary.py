"""Formatting of the summary that is printed at the end of a run."""

import numpy as np

from .._config import ESTIMATOR_PARAMETERS
from .._core.sparse_weights import SparseLinearModel
from .._fitted_model import FittedModel
from .._preprocessing.column_types import NUMERIC
from .._preprocessing.schema import SourceLayout
from .._serialization import SavedModel
from .._utils.array_api import HostArray
from .._utils.labels import UNKNOWN_CLASS
from .label_parsing import UNLABELED
from .messages import format_count

_MAX_LISTED_COLUMNS = 10
_STOP_REASON_MESSAGES = {
    "converged": "converged",
    "max_iter": "not converged",
    "max_steps": "not converged at --max_steps",
    "early_stopping": "stopped early, as held-out accuracy stalled",
}


def format_model(fitted_model: FittedModel) -> str:
    classes = format_count(len(fitted_model.class_order.labels), "class", "es")
    parts = [
        format_count(fitted_model.state.n_features, "feature"),
        classes,
        fitted_model.state.weights.model.dtype,
    ]
    if fitted_model.state.hidden_layer:
        parts.insert(
            1,
            format_count(
                fitted_model.state.hidden_layer.weights.shape[1], "hidden unit"
            ),
        )
    return f"Model: {', '.join(map(str, parts))}"


def format_column_types(fitted_model: FittedModel) -> list[str]:
    """Return a line with the columns of each type, unless they are all numbers."""
    schema = fitted_model.predictor.schema
    if not schema.column_types:
        return []
    file_indices = (schema.source_layout or SourceLayout()).feature_indices
    columns_by_type: dict[str, list[str]] = {}
    for j in range(schema.n_columns):
        number = 1 + (file_indices[j] if file_indices else j)
        name = str(schema.names[j] if schema.names else number)
        columns_by_type.setdefault(schema.column_types.get(j, NUMERIC).name, []).append(
            name
        )
    groups = []
    for type_name, names in columns_by_type.items():
        n_omitted = len(names) - _MAX_LISTED_COLUMNS
        more = f" and {n_omitted:,} more" if n_omitted > 0 else ""
        groups.append(f"{type_name} ({', '.join(names[:_MAX_LISTED_COLUMNS])}{more})")
    return [f"Columns: {'; '.join(groups)}"]


def format_training(saved: SavedModel) -> str:
    """Report the epoch count and stop reason, with hints if it did not converge."""
    options = ESTIMATOR_PARAMETERS[saved.estimator_name](**saved.params)
    history, params = saved.fitted_model.history, vars(options)
    mistakes, stop_reason = history.mistakes, history.stop_reason
    line = f"Training: {format_count(len(mistakes), 'epoch')}"
    if stop_reason == "max_iter" and not options._expects_convergence:
        return line
    line += f", {_STOP_REASON_MESSAGES[stop_reason]}"
    if stop_reason == "converged" and params.get("average"):
        line += " (the last weights converged; prediction uses the averaged weights)"
    elif stop_reason == "converged" and params.get("early_stopping"):
        line += (
            " (the last weights converged; prediction uses the weights with the best "
            "held-out accuracy)"
        )
    elif stop_reason == "max_iter" and len(mistakes):
        line += f" ({format_count(mistakes[-1], 'mistake')} in the last)"
        is_shuffled = (
            params.get("shuffle") or params.get("sampling", "cyclic") != "cyclic"
        )
        enabled_flags = {"--shuffle": is_shuffled, "--average": params.get("average")}
        suggestions = [
            *(flag for flag in enabled_flags if not enabled_flags[flag]),
            "scaled features",
        ]
        line += f"; --accurate may do better, or {', '.join(suggestions)}"
    return line


def format_accuracy(title: str, y_pred: HostArray, y_true: HostArray) -> str:
    n_correct = np.count_nonzero(y_pred == y_true)
    n_labeled = int(np.count_nonzero(y_true != UNLABELED))
    line = f"{title} accuracy: {n_correct / n_labeled:.2%}"
    line += f" ({n_correct:,} of {format_count(n_labeled, 'row')})"
    if n_unknown := int(np.count_nonzero(y_true == UNKNOWN_CLASS)):
        line += f"; {format_count(n_unknown, 'row')} had an unknown label"
    if n_labeled < len(y_true):
        line += f"; {format_count(len(y_true) - n_labeled, 'row')} had no label"
    return line


def format_class_metrics(
    fitted_model: FittedModel,
    y_pred: HostArray,
    y_true: HostArray,
    scores: HostArray | None,
) -> list[str]:
    """Return lines for the majority-class baseline, per-class recall and AUC.

    A higher value in `scores` favors the second of two sorted classes.
    """
    labels, order = (
        fitted_model.class_order.labels.tolist(),
        fitted_model.class_order.sort_order,
    )
    class_counts = np.bincount(y_true[y_true >= 0], minlength=len(labels))
    n_correct = np.bincount(y_true[y_pred == y_true], minlength=len(labels))
    if not class_counts.any():
        return []
    majority_fraction = class_counts.max() / np.count_nonzero(y_true != UNLABELED)
    recalls = (
        f"{labels[c]} {n_correct[c] / class_counts[c]:.2%}"
        for c in order
        if class_counts[c]
    )
    lines = [
        f"  Majority class: {majority_fraction:.2%} "
        f"({labels[int(class_counts.argmax())]})",
        f"  Recall: {', '.join(recalls)}",
    ]
    if scores is not None and class_counts.all():
        negative_scores, positive_scores = (
            np.sort(scores[y_true == order[0]]),
            scores[y_true == order[1]],
        )
        doubled_ranks = negative_scores.searchsorted(
            positive_scores, "left"
        ) + negative_scores.searchsorted(positive_scores, "right")
        lines.append(f"  AUC: {doubled_ranks.mean() / 2 / len(negative_scores):.4f}")
    return lines


def format_largest_weights(fitted_model: FittedModel, count: int) -> list[str]:
    """Return lines with the `count` largest positive weights of each class.

    If the model standardizes its features, the weights are in standardized units, so
    that they are comparable across features.
    """
    schema, model = (
        fitted_model.predictor.schema,
        SparseLinearModel.from_model(fitted_model.state.weights.prediction_model),
    )
    flat_indices, weights = model.get_entries()
    features, classes = np.divmod(flat_indices, model.n_classes)
    # Avoid generating all default names: a LIBSVM file can have billions of features.
    names = (
        None if schema.is_numeric and not schema.names else schema.get_feature_names()
    )
    is_positive_weight = (features < model.n_features) & (weights > 0)
    lines = ["Largest weights:"]
    for class_index in fitted_model.class_order.sort_order:
        entries = np.flatnonzero(is_positive_weight & (classes == class_index))
        top_entries = entries[np.argsort(-weights[entries], kind="stable")[:count]]
        terms = (
            f"{names[j] if names else f'x{j}'} {weight:+.3g}"
            for j, weight in zip(
                features[top_entries], weights[top_entries], strict=True
            )
        )
        label = fitted_model.class_order.labels[class_index]
        lines.append(f"  {label}: {', '.join(terms) or 'none'}")
    return lines
