"""A lock for each estimator, so that concurrent training calls lose no update.

The locks are kept outside the estimators, which are pickled, copied and cloned.
"""

import os
from threading import Lock, RLock
from typing import Any
from weakref import WeakValueDictionary

_registry_lock = Lock()
_locks_by_id: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""An entry exists only while a call holds or awaits it, so no id is ever stale."""


def get_training_lock(estimator: object) -> RLock:
    """Return the lock to hold from reading `estimator`'s model to replacing it."""
    with _registry_lock:
        lock: RLock = _locks_by_id.setdefault(id(estimator), RLock())
    return lock


def _reset_locks() -> None:
    """Discard locks that were held by threads which a forked child doesn't have."""
    global _registry_lock
    _registry_lock = Lock()
    _locks_by_id.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
