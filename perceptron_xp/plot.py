"""Plots of training curves and decision boundaries. Requires the `plot` extra."""

from collections.abc import Callable
from typing import Any

import numpy as np

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.colors import ListedColormap
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    error.add_note(
        "Plots need Matplotlib: install perceptron-xp with its extra [plot]."
    )
    raise

from ._engines import EnginePolicy
from ._fitted_model import FittedModel
from ._inference import predict_class_indices
from ._utils.array_api import HostArray, is_dask_collection, to_dense_host
from ._utils.dataframes import get_column_names, is_dataframe, make_dataframe_like
from ._utils.labels import encode_labels
from ._utils.validation import as_matrix, check_finite, check_not_empty

__all__ = ["decision_boundary", "loss_curve"]

_GRID_RESOLUTION = 600
_MARKERS = "os^Dv<>"
_MAX_LEGEND_ENTRIES = 20


def loss_curve(model: Any, ax: Axes | None = None) -> Axes:
    """Plot the training curve of a fitted model.

    The curve is the loss at each step if the model recorded it, and otherwise the
    number of mistakes in each epoch. With `early_stopping`, the held-out accuracy is
    plotted on a secondary y-axis.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted estimator from `perceptron_xp`, or a `Pipeline` that ends in one.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the training curve.

    Raises
    ------
    TypeError
        If `model` is not a `perceptron_xp` estimator or a `Pipeline` that ends in one.
    NotFittedError
        If `model` is not fitted.

    See Also
    --------
    decision_boundary : Plot the decision regions of a model with two features.
    """
    history = _get_fitted_model(model).history
    values = history.mistakes if history.losses is None else history.losses
    ax = plt.subplots()[1] if ax is None else ax
    marker = "o" if len(values) <= 50 else None
    ax.plot(np.arange(1, len(values) + 1), values, marker=marker, linewidth=1)
    if history.losses is None:
        ax.set(xlabel="epoch", ylabel="mistakes")
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    else:
        ax.set(xlabel="step", ylabel="loss, max(0, −y (w·x + b))")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.set_ylim(bottom=0)
    if (scores := history.validation_scores) is not None and len(scores):
        epoch_ends = np.arange(1, len(scores) + 1) * (len(values) / len(scores))
        accuracy_ax = ax.twinx()
        accuracy_ax.plot(epoch_ends, scores, color="C1", marker=marker, linewidth=1)
        accuracy_ax.set_ylabel("held-out accuracy", color="C1")
    return ax


def decision_boundary(model: Any, X: Any, y: Any, ax: Axes | None = None) -> Axes:
    """Plot the decision regions of a model with two features, and the samples.

    Each region is shaded with the color of its predicted class. The samples are drawn
    on top, with the color and marker of their true class. The legend is omitted if `y`
    has more than 20 classes.

    Parameters
    ----------
    model : estimator or Pipeline
        A fitted estimator from `perceptron_xp`, or a `Pipeline` that ends in one. It
        must take exactly two features.
    X : {array-like, sparse matrix, dataframe} of shape (n_samples, 2)
        The samples, from any supported backend. They determine the axis limits, and
        column names become the axis labels. A Dask collection is computed.
    y : array-like of shape (n_samples,)
        The true label of each sample.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. If None, a new figure is created.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes with the plot.

    Raises
    ------
    TypeError
        If `model` is not a `perceptron_xp` estimator or a `Pipeline` that ends in one.
    NotFittedError
        If `model` is not fitted.
    ValueError
        If `model` does not take two features, `X` is empty or not finite, or `y`
        contains a label that is not one of the model's classes.

    See Also
    --------
    loss_curve : Plot the training curve of a fitted model.
    """
    fitted_model, is_pipeline = _get_fitted_model(model), hasattr(model, "steps")
    n_features = fitted_model.state.n_features
    if is_pipeline:
        n_features = getattr(model, "n_features_in_", n_features)
    if n_features != 2:
        raise ValueError(
            f"decision_boundary requires two features, but the model has {n_features}. "
            "Fit a model on two numeric columns with no missing values."
        )
    names = (
        get_column_names(X)
        or (not is_pipeline and fitted_model.predictor.schema.names)
        or (0, 1)
    )
    if not (is_pipeline or fitted_model.predictor.schema.is_numeric):
        names = tuple(fitted_model.predictor.schema.get_feature_names())
    original_X = X
    if is_dask_collection(X) or is_dask_collection(y):
        from ._dask import compute_collections

        X, y, _ = compute_collections(X, y)
    X = as_matrix(X) if is_pipeline else fitted_model.predictor.encode_features(X)
    check_not_empty(X)
    check_finite(X)
    points = to_dense_host(X).astype(np.float64)
    classes = fitted_model.class_order.sorted_labels
    labels = encode_labels(y, len(points)).to_class_indices(classes)

    def predict_grid(grid: HostArray) -> HostArray:
        if not is_pipeline:
            indices = predict_class_indices(
                fitted_model.predictor.for_encoded_rows(), grid, EnginePolicy()
            )
            return fitted_model.class_order.ranks.take(indices)
        rows = (
            make_dataframe_like(original_X, grid) if is_dataframe(original_X) else grid
        )
        return encode_labels(model.predict(rows)).to_class_indices(classes)

    ax = plt.subplots()[1] if ax is None else ax
    colors = _get_class_colors(len(classes))
    _draw_regions(ax, predict_grid, points, colors)
    present_classes = np.unique(labels)
    handles = [
        ax.scatter(
            *points[labels == class_index].T,
            color=colors[class_index],
            marker=_MARKERS[class_index % len(_MARKERS)],
            edgecolors="black",
            linewidths=0.4,
        )
        for class_index in present_classes
    ]
    x_label, y_label = (
        name if isinstance(name, str) else f"feature {name}" for name in names
    )
    texts = [ax.set_xlabel(x_label), ax.set_ylabel(y_label)]
    if len(present_classes) <= _MAX_LEGEND_ENTRIES:
        # Set the texts afterwards: a legend omits labels that start with "_".
        legend = ax.legend(handles, ["class"] * len(handles), title="class")
        for text, label in zip(
            legend.get_texts(), classes[present_classes], strict=True
        ):
            text.set_text(str(label))
            texts.append(text)
    for text in texts:
        # A "$" in a name must not be parsed as mathtext.
        text.set(parse_math=False, usetex=False)
    return ax


def _get_fitted_model(model: Any) -> FittedModel:
    while hasattr(model, "steps"):
        model = model[-1]
    if not isinstance(model, FittedModel) and not hasattr(type(model), "_predictor"):
        raise TypeError(
            f"model must be an estimator from perceptron_xp, or a Pipeline that ends "
            f"in one, but it is a {type(model).__name__}."
        )
    return model if isinstance(model, FittedModel) else model._get_fitted_model()


def _get_class_colors(n_classes: int) -> HostArray:
    if n_classes <= 10:
        return np.asarray(plt.get_cmap("tab10")(np.arange(n_classes)))
    return np.asarray(plt.get_cmap("turbo")(np.linspace(0, 1, n_classes)))


def _draw_regions(
    ax: Axes,
    predict_grid: Callable[[HostArray], HostArray],
    points: HostArray,
    colors: HostArray,
) -> None:
    """Shade the predictions on a grid, which works for any boundary and class count."""
    low, high = points.min(axis=0), points.max(axis=0)
    margin = np.where(high > low, high - low, np.maximum(abs(high), 1)) / 12
    low, high = low - margin, high + margin
    x_values, y_values = np.linspace(low, high, _GRID_RESOLUTION).T
    grid = np.stack(np.meshgrid(x_values, y_values), axis=-1).reshape(-1, 2)
    predictions = predict_grid(grid).reshape(_GRID_RESOLUTION, _GRID_RESOLUTION)
    ax.imshow(
        predictions,
        cmap=ListedColormap(colors),
        vmin=-0.5,
        vmax=len(colors) - 0.5,
        alpha=0.25,
        extent=(low[0], high[0], low[1], high[1]),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
    )
    for class_index in np.unique(predictions)[1:]:
        ax.contour(
            x_values,
            y_values,
            predictions == class_index,
            [0.5],
            colors="black",
            linewidths=0.8,
        )
