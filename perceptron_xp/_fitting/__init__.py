"""Training. `batch_fit` and `incremental_fit` are the entry points.

Each is a short sequence of the steps in the other modules. A step takes a `Dataset`
and a `TrainingState`, changes neither, and returns new ones.
"""

from .batch_fit import fit_model
from .incremental_fit import partial_fit_model

__all__ = ["fit_model", "partial_fit_model"]
