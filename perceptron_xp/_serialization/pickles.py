"""An estimator's pickle: its attributes, with a record in place of the model.

It names no class of ours but the estimator's, so it opens in every later release.
"""

from typing import Any

from .._parameters import UnsavedFunction
from .._utils.array_api import is_non_numpy_array, to_host
from .migrations import pop_legacy_record
from .record import from_record, to_record
from .saved_model import ModelFileError


def to_pickle_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the state to pickle for an estimator's `__dict__`."""
    state = dict(attributes)
    if is_non_numpy_array(state.get("classes")):
        state["classes"] = to_host(state["classes"])  # so that it needs no device
    unsaved = {k: v.name for k, v in state.items() if isinstance(v, UnsavedFunction)}
    state |= dict.fromkeys(unsaved)
    if (fitted_model := state.pop("_fitted_model", None)) is not None:
        state["_record"] = to_record(fitted_model) | {"unsaved_functions": unsaved}
    elif unsaved:
        state["_unsaved_functions"] = unsaved
    return state


def from_pickle_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return an estimator's `__dict__` for the pickled state of any release."""
    attributes = dict(state)
    unsaved = attributes.pop("_unsaved_functions", {})
    record = attributes.pop("_record", None) or pop_legacy_record(attributes)
    if record is not None:
        try:
            attributes["_fitted_model"] = from_record(record)
        except ModelFileError as error:
            raise ValueError(f"This pickle {error}.") from None
        unsaved = record.get("unsaved_functions", {})
    return attributes | {key: UnsavedFunction(name) for key, name in unsaved.items()}
