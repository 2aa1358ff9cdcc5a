"""The estimators' parameters, and their validated, immutable form for one call.

Each parameter is declared once, here. The estimators' docstrings define them.
"""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

from ._parameters import (
    BOOLEAN,
    CLASS_WEIGHT,
    CLASSES,
    COLUMN_TYPES,
    COUNT_OR_AUTO,
    FRACTION,
    FUNCTION,
    INIT,
    MARGIN,
    OPTIONAL_COUNT,
    POSITIVE,
    POSITIVE_COUNT,
    SEED,
    SHUFFLE,
    Parameters,
    declare_parameter,
    make_choice_constraint,
    override_default,
)

ENGINES = ("auto", "cpu", "cuda", "portable", "textbook")


class CommonParameters(Parameters):
    """The parameters of every estimator."""

    _is_sign: ClassVar[bool] = False
    _expects_convergence: ClassVar[bool] = True

    max_iter: int | str = declare_parameter(COUNT_OR_AUTO, default=1000, kw_only=False)
    classes: Any = declare_parameter(
        CLASSES, "every label, in tie-breaking order", default=None
    )
    learning_rate: float = declare_parameter(POSITIVE, "the step size", default=1.0)
    init: str | Callable[..., Any] = declare_parameter(
        INIT, "the initial weights", default="zeros"
    )
    average: bool = declare_parameter(
        BOOLEAN, "predict with averaged weights: better on noisy data", default=False
    )
    shuffle: bool | str = declare_parameter(
        SHUFFLE, "visit the rows in a new order each epoch", default=False
    )
    fit_intercept: bool = declare_parameter(BOOLEAN, "learn biases", default=True)
    class_weight: Mapping[Any, float] | str | None = declare_parameter(
        CLASS_WEIGHT, "'balanced', 'auto', or pairs such as spam=3 ham=1", default=None
    )
    early_stopping: bool = declare_parameter(
        BOOLEAN, "stop when validation accuracy stops improving", default=False
    )
    validation_fraction: float = declare_parameter(
        FRACTION, "the fraction of rows to hold out", default=0.1
    )
    n_iter_no_change: int = declare_parameter(
        POSITIVE_COUNT, "stop after this many epochs without improvement", default=5
    )
    fill_missing: bool = declare_parameter(BOOLEAN, default=False)
    column_types: Mapping[Any, str] | None = declare_parameter(
        COLUMN_TYPES, default=None
    )
    warm_start: bool = declare_parameter(BOOLEAN, default=False)
    random_state: Any = declare_parameter(
        SEED, "the random seed", default=None, flag="seed"
    )
    engine: str = declare_parameter(make_choice_constraint(*ENGINES), default="auto")
    verbose: bool = declare_parameter(default=False)


class MulticlassParameters(CommonParameters):
    """The parameters of `Perceptron`."""

    update: Callable[..., Any] | None = declare_parameter(FUNCTION, default=None)
    margin: float | str = declare_parameter(
        MARGIN, "also update on correct rows within this margin", default=0.0
    )
    standardize: bool = declare_parameter(
        BOOLEAN, "centre and scale the features", default=False
    )
    probability: bool = declare_parameter(
        BOOLEAN, "also calibrate probabilities", default=False
    )


class MarginParameters(MulticlassParameters):
    """The parameters of `MarginPerceptron`."""

    _expects_convergence = False

    max_iter: int | str = override_default(default="auto", kw_only=False)
    init: str | Callable[..., Any] = override_default(default="auto")
    class_weight: Mapping[Any, float] | str | None = override_default(default="auto")
    margin: float | str = override_default(default="auto")
    standardize: bool = override_default(default=True)
    average: bool = override_default(default=True)
    shuffle: bool | str = override_default(default="once")
    fill_missing: bool = override_default(default=True)
    random_state: Any = override_default(default=0)
    solver: str = declare_parameter(
        make_choice_constraint("auto", "sequential", "minibatch"),
        "with --accurate or --hidden: the solver",
        default="auto",
    )


class _LayerParameters(Parameters):
    """A separate base class, so that `n_hidden` is the first positional parameter."""

    n_hidden: int | str = declare_parameter(COUNT_OR_AUTO, default=0)


class HiddenParameters(MarginParameters, _LayerParameters):
    """The parameters of `HiddenLayerPerceptron`."""

    n_hidden: int | str = override_default(default="auto", kw_only=False)
    max_iter: int | str = override_default(default="auto")
    init: str | Callable[..., Any] = override_default(default="zeros")


class SignParameters(CommonParameters):
    """The parameters of `SignPerceptron`."""

    _is_sign = True

    sampling: str = declare_parameter(
        make_choice_constraint("cyclic", "shuffle", "random"),
        "the row order",
        default="cyclic",
    )
    max_steps: int | None = declare_parameter(
        OPTIONAL_COUNT, "the maximum number of row visits", default=None
    )
    record_loss: bool = declare_parameter(
        BOOLEAN, "record each step's loss, and plot it", default=False
    )


ESTIMATOR_PARAMETERS: dict[str, type[CommonParameters]] = {
    "Perceptron": MulticlassParameters,
    "MarginPerceptron": MarginParameters,
    "HiddenLayerPerceptron": HiddenParameters,
    "SignPerceptron": SignParameters,
    "MixingPerceptron": MulticlassParameters,
}
"""Each public estimator's parameters, by class name."""


class TrainingConfig(NamedTuple):
    """The validated parameters of one training call.

    A parameter that the estimator lacks has the value that disables it. "auto" values
    that depend on the data are resolved later, into a `TrainingPlan`.
    """

    max_iter: int | str
    classes: Any
    learning_rate: float
    init: str | Callable[..., Any]
    average: bool
    fit_intercept: bool
    class_weight: Mapping[Any, float] | str | None
    """Never "auto", which sets only `reweights_minority_class`."""
    early_stopping: bool
    validation_fraction: float
    n_iter_no_change: int
    fill_missing: bool
    column_types: Mapping[Any, str] | None
    warm_start: bool
    random_state: Any
    engine: str
    verbose: bool
    update: Callable[..., Any] | None
    margin: float | str
    standardize: bool
    probability: bool
    n_hidden: int | str
    solver: str
    sampling: str
    """"cyclic", "random", or from the `shuffle` parameter "shuffle" or "once"."""
    max_steps: int | None
    record_loss: bool
    is_sign: bool
    """Whether the rule is `SignPerceptron`'s."""
    reweights_minority_class: bool
    is_incremental: bool
    """Whether the call is `partial_fit`."""

    @property
    def visits_every_row(self) -> bool:
        """Whether training is certain to score each row of non-zero weight."""
        is_limited = self.max_iter == 0 or self.max_steps is not None
        return not is_limited and self.sampling != "random"

    @property
    def is_random(self) -> bool:
        """Whether training draws random numbers."""
        samples_rows = self.early_stopping or self.probability or bool(self.n_hidden)
        return self.sampling != "cyclic" or not self.has_zero_init or samples_rows

    @property
    def has_zero_init(self) -> bool:
        """Whether the weights are allocated as zeros."""
        return self.init in ("zeros", "auto")


_DEFAULTS = {
    name: declaration.default
    for group in (MulticlassParameters, SignParameters, _LayerParameters)
    for name, declaration in group._declarations.items()
} | {"solver": "sequential"}


def create_config(parameters: CommonParameters) -> TrainingConfig:
    """Validate an estimator's parameters for `fit`.

    Raises
    ------
    ValueError
        If a value is invalid, or two values contradict each other.
    """
    return TrainingConfig._make(_read_fields(_validate_parameters(parameters)))


def create_incremental_config(
    parameters: CommonParameters, classes: Any
) -> TrainingConfig:
    """Validate an estimator's parameters for `partial_fit`, which runs one epoch.

    Parameters
    ----------
    parameters : CommonParameters
    classes : array or None
        The declared classes of this call. They replace `parameters.classes`.

    Raises
    ------
    ValueError
        As `create_config`, and for parameters that need the whole data set.
    """
    values = _validate_parameters(parameters)
    if values["early_stopping"]:
        raise ValueError(
            "partial_fit runs a single epoch and holds no rows out, so early_stopping "
            "can't apply. Set early_stopping=False, or call fit."
        )
    if values["class_weight"] == "balanced":
        raise ValueError(
            "class_weight='balanced' needs all the labels, but partial_fit sees one "
            "batch. Pass the weights as a dict."
        )
    values["max_iter"], values["verbose"], values["classes"] = 1, False, classes
    values["is_incremental"] = True
    return TrainingConfig._make(_read_fields(values))


_read_fields = itemgetter(*TrainingConfig._fields)


def _validate_parameters(parameters: CommonParameters) -> dict[str, Any]:
    """Return the value of each `TrainingConfig` field."""
    values = _DEFAULTS.copy()
    for name, declaration in parameters._declarations.items():
        values[name] = value = getattr(parameters, name)
        # A base class's default, such as None, is valid too.
        if value is not declaration.default and value is not _DEFAULTS[name]:
            declaration.validate_value(name, value)
    if shuffle := values["shuffle"]:
        if values["sampling"] == "random":
            raise ValueError("shuffle contradicts sampling='random'. Set only one.")
        values["sampling"] = "once" if shuffle == "once" else "shuffle"
    values["standardize"] = values["standardize"] or bool(values["n_hidden"])
    values["is_sign"], values["is_incremental"] = parameters._is_sign, False
    # Reweighting is compensated by bias offsets that are fitted on the training rows.
    values["reweights_minority_class"] = bool(
        isinstance(values["class_weight"], str)
        and values["margin"]
        and values["fit_intercept"]
        and not values["early_stopping"]
    )
    if values["class_weight"] == "auto":
        values["class_weight"] = None
    return values
