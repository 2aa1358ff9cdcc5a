"""The steps of one command: read, train, predict, write outputs and print a summary."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module

from .. import _serialization
from .._engines import EnginePolicy
from .._fitted_model import FittedModel
from .._inference import (
    compute_decision_scores,
    predict_class_indices,
    predict_probabilities,
)
from .._serialization import SavedModel
from .._utils.array_api import (
    HOST,
    Array,
    ArrayContext,
    HostArray,
    get_array_context,
    is_sparse,
    to_host,
)
from .._utils.labels import UNKNOWN_CLASS
from .._utils.validation import NonFiniteValueError
from . import datasets, outputs, summary, training
from .datasets import FileDataset
from .label_parsing import UNLABELED
from .messages import print_error


def _select_array_context(backend: str, device: str | None) -> ArrayContext:
    """Return the array context that --backend and --device specify."""
    if backend == "numpy":
        if device not in (None, "cpu"):
            raise ValueError(
                f"NumPy has no device {device!r}. Add --backend torch, cupy or jax."
            )
        return HOST
    library = import_module(backend)
    device_type, _, index = (device or "").partition(":")
    try:
        if backend == "torch":
            return get_array_context(library.zeros(1, device=device))
        if backend == "jax":
            library.config.update("jax_enable_x64", True)
            jax_device = library.devices(device_type or None)[int(index or 0)]
            return get_array_context(library.numpy.zeros(1, device=jax_device))
        if device_type not in ("", "cuda"):
            raise ValueError("valid devices are cuda, cuda:1 and so on")
        library.cuda.Device(int(index or 0)).use()
        return get_array_context(library.zeros(1))
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"{backend} can't use the device {device!r}: {reason}"
        ) from None


@dataclass(frozen=True)
class _Predictions:
    """The features of a dataset, and each row's true and predicted class index."""

    X: Array
    y_true: HostArray | None
    y_pred: HostArray
    scores: HostArray | None
    """Decision scores for the AUC. Set only for labeled rows and two classes."""
    probabilities: HostArray | None = None


def run_command(args: Namespace) -> None:
    """Execute the command that the parsed `args` describe."""
    outputs.check_output_paths(args)
    context = _select_array_context(args.backend, args.device)
    saved = (
        _serialization.read_model(args.input_model_file)
        if args.input_model_file
        else None
    )
    dtype = saved.fitted_model.state.weights.model.dtype if saved else None
    if dtype is not None and args.dtype not in (None, dtype.name):
        raise ValueError(
            f"--dtype is {args.dtype}, but the dtype of {args.input_model_file} is "
            f"{dtype} and can't be changed."
        )
    if args.largest_weights and _has_hidden_layer(args, saved):
        raise ValueError(
            "--largest_weights needs a linear model, but this one has a hidden layer. "
            "Train with --accurate instead."
        )
    train_result = None
    if args.training_file:
        saved, train_result = _run_training(args, saved, context)
    assert saved is not None
    if args.probabilities_file and saved.fitted_model.predictor.temperature is None:
        raise ValueError(
            "--probabilities_file needs a model that was trained with --probability "
            "and saved as .npz."
        )
    # Save the model first, so that an invalid test file does not lose it.
    if args.output_model_file:
        _serialization.write_model(saved, args.output_model_file)

    test_result = _run_prediction(args, saved, context) if args.test_file else None
    fitted_model = saved.fitted_model
    if test_result:
        outputs.write_predictions(
            args.predictions_file, fitted_model.class_order.labels, test_result.y_pred
        )
    if test_result and test_result.probabilities is not None:
        classes = fitted_model.class_order.sorted_labels
        outputs.write_probabilities(
            args.probabilities_file, classes, test_result.probabilities
        )
    if args.plot_file:
        plotted = train_result or test_result
        labeled_rows = None
        if (
            plotted
            and plotted.y_true is not None
            and plotted.y_true.min(initial=0) >= 0
        ):
            labeled_rows = plotted.X, fitted_model.class_order.labels[plotted.y_true]
        outputs.write_plot(args.plot_file, fitted_model, labeled_rows)

    lines = [
        summary.format_model(fitted_model),
        *summary.format_column_types(fitted_model),
        *([summary.format_training(saved)] if train_result else []),
    ]
    for title, predictions in (("Training", train_result), ("Test", test_result)):
        if predictions and predictions.y_true is not None:
            lines.append(
                summary.format_accuracy(title, predictions.y_pred, predictions.y_true)
            )
            if title == "Test" or not test_result or test_result.y_true is None:
                lines += summary.format_class_metrics(
                    fitted_model,
                    predictions.y_pred,
                    predictions.y_true,
                    predictions.scores,
                )
    if args.largest_weights:
        lines += summary.format_largest_weights(fitted_model, args.largest_weights)
    sys.stdout.flush()
    is_stdout_used = test_result and not args.predictions_file
    stream = sys.stderr if is_stdout_used else sys.stdout
    # The stream's encoding may be unable to represent some labels.
    encoding = stream.encoding or "utf-8"
    text = "\n".join(lines).encode(encoding, "backslashreplace")
    print(text.decode(encoding), file=stream)


def _has_hidden_layer(args: Namespace, previous: SavedModel | None) -> bool:
    return (
        previous.estimator_name if previous else args.estimator
    ) == "HiddenLayerPerceptron"


def _run_training(
    args: Namespace, previous: SavedModel | None, context: ArrayContext
) -> tuple[SavedModel, _Predictions]:
    # Validate the options before reading a possibly large file.
    training.resolve_estimator_params(args, previous)
    model = previous.fitted_model if previous else None
    dataset = datasets.read_dataset(
        args, args.training_file, args.labels_file, model, is_training=True
    )
    if dataset.labels is None:
        raise ValueError(
            f"{args.training_file} has the model's features, but no labels. Specify "
            "them with --label_column or -l."
        )
    classes = training.resolve_classes(args, dataset, previous)
    hint = "List every class in --classes when training starts"
    y = dataset.labels.to_class_indices(classes, hint=hint)
    if args.output_model_file:
        _serialization.check_format_supports(
            args.output_model_file,
            classes,
            dataset.schema,
            _has_hidden_layer(args, previous),
        )
    outputs.check_labels_writable(args.predictions_file, classes)
    with _move_to_device(dataset, context) as X:
        saved = training.train_model(args, dataset, X, y, classes, previous)
        y = dataset.labels.to_class_indices(
            saved.fitted_model.class_order.labels, hint=hint
        )
        return saved, _predict_dataset(saved.fitted_model, dataset, X, y, args.engine)


def _run_prediction(
    args: Namespace, saved: SavedModel, context: ArrayContext
) -> _Predictions:
    fitted_model = saved.fitted_model
    dataset = datasets.read_dataset(
        args, args.test_file, args.test_labels_file, fitted_model, is_training=False
    )
    y_true = _encode_test_labels(dataset, fitted_model)
    with _move_to_device(dataset, context) as X:
        predictions = _predict_dataset(fitted_model, dataset, X, y_true, args.engine)
        if args.probabilities_file:
            policy = EnginePolicy(args.engine)
            predictor = fitted_model.predictor.for_encoded_rows()
            probabilities = predict_probabilities(predictor, X, policy)
            return replace(predictions, probabilities=to_host(probabilities))
        return predictions


def _encode_test_labels(
    dataset: FileDataset, fitted_model: FittedModel
) -> HostArray | None:
    """Return each test row's class index, or None if no row has a label."""
    if dataset.labels is None:
        return None
    try:
        y_true = dataset.labels.to_class_indices(
            fitted_model.class_order.labels, hint=None
        )
        if dataset.is_label_guessed and UNKNOWN_CLASS in y_true:
            hint = "Pass the column to --label_column or --ignore_columns"
            dataset.labels.to_class_indices(fitted_model.class_order.labels, hint=hint)
    except ValueError:
        # Features that were matched by name are correct whatever an unused column
        # contains, so a wrong guess of the label column is not an error.
        if not (
            dataset.is_label_guessed
            and dataset.file.names
            and fitted_model.predictor.schema.names
        ):
            raise
        print_error(
            f"note: {dataset.file.path}: that column does not contain the model's "
            "labels."
        )
        return None
    return y_true if (y_true != UNLABELED).any() else None


def _predict_dataset(
    fitted_model: FittedModel,
    dataset: FileDataset,
    X: Array,
    y_true: HostArray | None,
    engine: str,
) -> _Predictions:
    predictor = fitted_model.predictor.for_encoded_rows()
    policy, scores = EnginePolicy(engine), None
    if y_true is not None and predictor.model.n_classes == 2:
        scores = to_host(compute_decision_scores(predictor, X, policy))
    y_pred = predict_class_indices(predictor, X, policy)
    return _Predictions(dataset.X, y_true, y_pred, scores)


@contextmanager
def _move_to_device(dataset: FileDataset, context: ArrayContext) -> Iterator[Array]:
    """Yield the features on the device, and add file locations to NaN/inf errors."""
    try:
        yield dataset.X if is_sparse(dataset.X) else context.to_device(dataset.X)
    except NonFiniteValueError as error:
        raise datasets.to_file_error(
            error, dataset.file, dataset.source_columns
        ) from None
