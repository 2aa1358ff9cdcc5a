"""Training from the flags. The result equals that of the corresponding estimator."""

import sys
from argparse import Namespace
from typing import Any

import numpy as np

from .._config import ESTIMATOR_PARAMETERS, TrainingConfig, create_config
from .._fitting import fit_model
from .._fitting.dataset import MemorySource
from .._preprocessing.column_values import parse_number
from .._serialization import SavedModel
from .._utils.array_api import (
    Array,
    DType,
    HostArray,
    get_array_context,
    infer_model_dtype,
)
from . import label_parsing
from .arguments import ESTIMATOR_FLAGS
from .datasets import FileDataset


def resolve_estimator_params(
    args: Namespace, previous: SavedModel | None
) -> tuple[str, dict[str, Any]]:
    """Return the estimator's class name and its validated parameters.

    Parameters that refer to labels are left out, as they depend on the table.
    """
    requested = args.estimator
    name = previous.estimator_name if previous else requested or "Perceptron"
    if name == "MixingPerceptron" or requested not in (None, name):
        raise ValueError(
            f"{args.input_model_file} contains a {name}, which can't continue training "
            f"as a {requested or 'Perceptron'}."
        )
    if previous and args.classes:
        raise ValueError(
            "--classes applies only to a new model. A model from -m keeps its classes."
        )
    flag_values = {
        key: vars(args)[key] for key in ESTIMATOR_FLAGS if vars(args)[key] is not None
    }
    for key in flag_values.keys() - ESTIMATOR_PARAMETERS[name]._declarations.keys():
        if name == "SignPerceptron":
            raise ValueError(f"--{key} is incompatible with --sign.")
        required = "--accurate or --hidden" if key == "solver" else "--sign"
        raise ValueError(f"--{key} needs {required}.")
    flag_values = {
        key: value for key, value in flag_values.items() if not isinstance(value, list)
    }
    limit = args.max_iterations
    epochs = ESTIMATOR_PARAMETERS[name].max_iter if limit is None else limit
    params = (previous.params if previous else {}) | flag_values | {"max_iter": epochs}
    _create_config(args, name, params)
    return name, params


def _create_config(
    args: Namespace, name: str, params: dict[str, Any]
) -> TrainingConfig:
    run_params = {"engine": args.engine, "verbose": sys.stderr.isatty()}
    return create_config(ESTIMATOR_PARAMETERS[name](**params | run_params))


def resolve_classes(
    args: Namespace, dataset: FileDataset, previous: SavedModel | None
) -> HostArray:
    """Return the classes of `previous`, of --classes, or of the training labels.

    The last are in order of first appearance, as in mlpack, unless a model flag is set.
    Then they are sorted, so that +1 and not −1 is the positive class of --sign, and so
    that --accurate trains the same model as `MarginPerceptron()`.
    """
    assert dataset.labels is not None
    if previous:
        return previous.fitted_model.class_order.labels
    if args.classes:
        return label_parsing.parse_classes_flag(args.classes)
    return (
        np.sort(dataset.labels.infer_classes())
        if args.estimator
        else dataset.labels.infer_classes()
    )


def train_model(
    args: Namespace,
    dataset: FileDataset,
    X: Array,
    y: HostArray,
    classes: HostArray,
    previous: SavedModel | None,
) -> SavedModel:
    """Train on `X`, where `y` has each row's index in `classes`."""
    name, params = resolve_estimator_params(args, previous)
    if args.class_weight:
        params["class_weight"] = _parse_class_weight(args.class_weight, classes)
    if not previous:
        params |= {"classes": classes.tolist(), "fill_missing": args.fill_missing}
    if dataset.column_types and dataset.schema:
        keys = dataset.schema.names or range(dataset.schema.n_columns)
        declared = {keys[j]: name for j, name in dataset.column_types.items()}
        params["column_types"] = (params.get("column_types") or {}) | declared
    labels = (classes.astype(object) if classes.dtype.kind == "U" else classes)[y]
    dtype = np.dtype(args.dtype or _get_default_dtype(dataset, X))
    fitted_model = fit_model(
        MemorySource(X, labels, schema=dataset.schema),
        _create_config(args, name, params),
        previous.fitted_model if previous else None,
        dtype=dtype,  # which avoids a copy of X
    )
    return SavedModel(name, params, fitted_model)


def _get_default_dtype(dataset: FileDataset, X: Array) -> DType:
    dtype = dataset.file.dtype
    return (
        dtype
        if dtype is not None and get_array_context(X).supports_dtype(dtype)
        else infer_model_dtype(X)
    )


def _parse_class_weight(
    arguments: list[str], classes: HostArray
) -> str | dict[Any, float]:
    """Parse --class_weight: "balanced", "auto", or LABEL=WEIGHT pairs."""
    if arguments in (["balanced"], ["auto"]):
        return arguments[0]
    weights = {}
    for argument in arguments:
        label, equals, text = argument.rpartition("=")
        if not equals or (weight := parse_number(text)) is None:
            raise ValueError(
                f"--class_weight takes 'balanced' or LABEL=WEIGHT, but got "
                f"{argument!r}."
            )
        raw_label = label_parsing.parse_flag_labels([label], "--class_weight")
        [index] = raw_label.to_class_indices(classes, hint="Use one of them")
        weights[classes.tolist()[index]] = weight
    return weights
