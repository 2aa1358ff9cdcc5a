"""How an estimator parameter is declared.

The constructor, the validation and the command-line flag are all generated from the
declaration. The command line reads it for `--help`, so NumPy is imported only when a
value is validated.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, make_dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, dataclass_transform


@dataclass(frozen=True)
class UnsavedFunction:
    """Placeholder for a custom `init` or `update`, which a model file doesn't store."""

    name: str


class Constraint(NamedTuple):
    """The values that a parameter accepts in addition to its default."""

    is_satisfied_by: Callable[[Any], bool]
    description: str
    cli_type: Any = None
    """The type of the flag's argument: bool, int, float, list or a tuple of choices."""


class Parameter(NamedTuple):
    """The declaration of one constructor parameter."""

    default: Any
    constraint: Constraint | None
    help: str | None
    """The help text of its flag. None if the command line has no generated flag."""
    flag: str | None
    """The flag's name, if it differs from the parameter's."""
    kw_only: bool
    annotation: Any = Any

    def validate_value(self, name: str, value: object) -> None:
        """Raise ValueError unless `value` satisfies the constraint."""
        if self.constraint is None or self.constraint.is_satisfied_by(value):
            return
        if isinstance(value, UnsavedFunction):
            raise ValueError(
                f"This model was trained with a custom {name} function, {value.name}, "
                "which a model file doesn't store. To continue training, first call "
                f"set_params({name}=...) with it in Python."
            )
        raise ValueError(
            f"{name} must be {self.constraint.description}, but it is {value!r}."
        )


def declare_parameter(
    constraint: Constraint | None = None,
    help: str | None = None,
    *,
    default: Any,
    flag: str | None = None,
    kw_only: bool = True,
) -> Any:
    """Declare a parameter in the body of a `Parameters` subclass."""
    return Parameter(default, constraint, help, flag, kw_only)


class _DefaultOverride(NamedTuple):
    default: Any
    kw_only: bool


def override_default(*, default: Any, kw_only: bool = True) -> Any:
    """Give a parameter of a base class another default."""
    return _DefaultOverride(default, kw_only)


@dataclass_transform(
    eq_default=False,
    kw_only_default=True,
    field_specifiers=(declare_parameter, override_default),
)
class Parameters:
    """Base class that generates a scikit-learn constructor from the declarations.

    It is not a dataclass itself, because Dask would then tokenize two estimators with
    equal parameters as equal, whatever their weights.
    """

    _declarations: ClassVar[dict[str, Parameter]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in reversed(cls.__bases__):
            cls._declarations = cls._declarations | getattr(base, "_declarations", {})
        for name, value in list(vars(cls).items()):
            if isinstance(value, _DefaultOverride):
                value = cls._declarations[name]._replace(**value._asdict())
            if isinstance(value, Parameter):
                annotation = inspect.get_annotations(cls)[name]
                cls._declarations[name] = value._replace(annotation=annotation)
                setattr(cls, name, value.default)
        # Each class gets its own constructor, so that a TypeError names that class. A
        # constructor that a user wrote is left in place.
        if cls.__init__ is object.__init__ or hasattr(cls.__init__, "is_generated"):
            cls.__init__ = _generate_constructor(cls)  # type: ignore[method-assign]


def _generate_constructor(cls: type[Parameters]) -> Any:
    fields = [
        (name, p.annotation, field(default=p.default, kw_only=p.kw_only))
        for name, p in cls._declarations.items()
    ]
    template = make_dataclass(cls.__name__, fields, repr=False, eq=False)
    constructor = vars(template)["__init__"]
    constructor.is_generated = True
    return constructor


def is_count(value: Any) -> bool:
    """Return whether `value` is a non-negative integer, and not a bool."""
    is_integer = type(value) is int or (
        isinstance(value, Integral) and not isinstance(value, bool)
    )
    return is_integer and bool(value >= 0)


def _is_positive(value: Any, upper_bound: float = math.inf) -> bool:
    return isinstance(value, float | Real) and 0 < float(value) < upper_bound


def _is_choice(value: object, *choices: str) -> bool:
    return isinstance(value, str) and value in choices


def _is_boolean(value: object) -> bool:
    import numpy as np

    return isinstance(value, bool | np.bool_)


def _is_seed(value: object) -> bool:
    import numpy as np

    return is_count(value) or isinstance(
        value, np.random.RandomState | np.random.Generator
    )


def _is_margin(value: object) -> bool:
    is_zero = isinstance(value, Real) and value == 0
    return _is_positive(value) or is_zero or _is_choice(value, "auto")


def _is_class_weight(value: object) -> bool:
    if not isinstance(value, Mapping):
        return _is_choice(value, "balanced", "auto")
    return all(_is_positive(weight) or weight == 0 for weight in value.values())


COLUMN_TYPE_NAMES = "number", "category", "text", "date", "ignore"


def is_column_type(value: object) -> bool:
    """Return whether `value` is one of `COLUMN_TYPE_NAMES` or a `strptime` format."""
    return isinstance(value, str) and (value in COLUMN_TYPE_NAMES or "%" in value)


def make_choice_constraint(*choices: str) -> Constraint:
    """Return the constraint that accepts only the strings `choices`."""
    return Constraint(
        lambda value: _is_choice(value, *choices), f"one of {choices}", choices
    )


BOOLEAN = Constraint(_is_boolean, "True or False", bool)
OPTIONAL_COUNT = Constraint(is_count, "None or a non-negative integer", int)
POSITIVE_COUNT = Constraint(
    lambda value: is_count(value) and value > 0, "a positive integer", int
)
POSITIVE = Constraint(_is_positive, "above 0", float)
FRACTION = Constraint(lambda value: _is_positive(value, 1), "between 0 and 1", float)
COUNT_OR_AUTO = Constraint(
    lambda value: is_count(value) or _is_choice(value, "auto"),
    "a non-negative integer or 'auto'",
)
MARGIN = Constraint(_is_margin, "0 or more, or 'auto'", float)
SHUFFLE = Constraint(
    lambda value: _is_boolean(value) or _is_choice(value, "once"),
    "True, False or 'once'",
    bool,
)
FUNCTION = Constraint(callable, "a function")
INIT = Constraint(
    lambda value: callable(value) or _is_choice(value, "zeros", "random", "auto"),
    "'zeros', 'random', 'auto' or a function",
    ("zeros", "random", "auto"),
)
SEED = Constraint(_is_seed, "None, a non-negative integer or a NumPy generator", int)
CLASSES = Constraint(lambda _: True, "labels", list)  # `as_classes` validates them
CLASS_WEIGHT = Constraint(
    _is_class_weight,
    "None, 'auto', 'balanced' or a dict of finite, non-negative weights",
    list,
)
COLUMN_TYPES = Constraint(
    lambda value: (
        isinstance(value, Mapping) and all(map(is_column_type, value.values()))
    ),
    f"None or a dict from a column to one of {COLUMN_TYPE_NAMES}, or to a date format "
    "such as '%d/%m/%Y'",
)
