"""The one place that knows how released versions stored a model.

Release 0.1.0 pickled the package's own objects, under private names, and later ones did
so with `UnsavedFunction`. Stub modules provide those names, and yield a record.
"""

import math
import sys
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from .._parameters import UnsavedFunction

_LEGACY_MODEL_KEY = "_fitted"


def upgrade_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a record of any released version in the current version's form."""
    upgrades = _upgrade_from_v1, _upgrade_from_v2, _upgrade_from_v3
    for upgrade in upgrades[record["version"] - 1 :]:
        record = upgrade(record)
    return record


def _upgrade_from_v3(record: Mapping[str, Any]) -> Mapping[str, Any]:
    added = dict.fromkeys(("replay_rows", "replay_checkpoint", "seen_rows"))
    added["solver"] = "sequential"
    return {**record, **added, "inputs": _upgrade_schema_from_v3(record["inputs"])}


def _upgrade_schema_from_v3(old: Any) -> Any:
    """Version 3 had no pooled levels or character n-grams, and had dates in UTC."""
    if not isinstance(old, dict):
        return old
    added: dict[str, list[Any]] = {
        "categories": [False],
        "dates": [None, None, "UTC"],
        "sentences": [False],
    }
    return old | {
        "kinds": [[*kind, *added.get(kind[1], ())] for kind in old["kinds"]],
        "feature_order": None,
        "optional_keys": False,
        "fill_counts": None,
        "observed_values": [],
    }


def _upgrade_from_v2(record: Mapping[str, Any]) -> Mapping[str, Any]:
    absent = dict.fromkeys(("rare", "offsets", "certainty", "window", "hidden"))
    added = {
        "weight": 1.0,
        "words": False,
        "shown": True,
        "closed": False,
        "awaits_layer": False,
    }
    return {**record, **absent, **added, "inputs": _upgrade_schema_from_v2(record)}


def _upgrade_schema_from_v2(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """Version 2 had categories, fills for the other columns, and `label_column`."""
    old, label = record["inputs"] or {}, record.get("label_column")
    if not (old or label):
        return None
    columns, fills = old.get("categories"), old.get("fills")
    if fills is not None:
        means = iter(fills)
        fills = [
            -float(c[0] != "") if c else next(means, math.nan) for c in columns or ()
        ]
    name, position = label or ("", None)
    return {
        "n_columns": len(columns) if columns else record["n_features"],
        "names": old["names"] if columns else record["feature_names"],
        "kinds": [[j, "categories", c] for j, c in enumerate(columns or ()) if c],
        "fills": fills,
        "flagged": [],
        "origin": [name, position, [], 0, [], old.get("zero_based", False)],
    }


def _upgrade_from_v1(record: Mapping[str, Any]) -> Mapping[str, Any]:
    absent = "cells", "scaled_columns", "shift", "scale", "mean_square", "temperature"
    added = {
        "n_features": len(record["table"]) - 1,
        "standardized": False,
        "inputs": None,
    }
    return {**record, **dict.fromkeys(absent), **added}


class _LegacyObject(SimpleNamespace):
    """Takes whatever attributes a pickle gives it."""


def _restore_legacy_state(table: Any, lag: Any, visits: int) -> dict[str, Any]:
    return {"table": table, "lag": lag, "visits": visits}


def register_legacy_modules() -> None:
    """Make the private names in old pickles importable.

    A pickle names its estimator's class first, whose import calls this function.
    """
    modules: dict[str, dict[str, Any]] = {
        "_arrays": {"place_of": lambda _: None},
        "_fitted": {"Fitted": _LegacyObject},
        "_model": {"Model": lambda table: table, "State": _restore_legacy_state},
        "_options": {"UnsavedFunction": UnsavedFunction},
        "_order": {"Stream": _LegacyObject},
        "_solver.parameters": {"UnsavedFunction": UnsavedFunction},
        "_training": {"History": _LegacyObject},
    }
    for name, contents in modules.items():
        module = ModuleType(f"perceptron_xp.{name}")
        vars(module).update(contents)
        sys.modules[module.__name__] = module


def pop_legacy_record(state: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the model from the attributes of a 0.1.0 pickle, and return its record."""
    if (old := state.pop(_LEGACY_MODEL_KEY, None)) is None:
        return None
    names = "sign", "classes", "feature_names", "engine"
    fields = {name: getattr(old, name) for name in names}
    return {
        "version": 1,
        **fields,
        **old.state,
        **vars(old.history),
        **vars(old.stream),
    }
