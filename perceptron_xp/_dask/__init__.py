"""Training and prediction on Dask collections. Only this package imports Dask."""

from .chunks import compute_collections
from .dataset import DaskSource
from .inference import apply_lazily, count_correct
from .trainers import MixingTrainer

__all__ = [
    "DaskSource",
    "MixingTrainer",
    "apply_lazily",
    "compute_collections",
    "count_correct",
]
