"""Parallel training on Dask. Needs the `dask` extra."""

from typing import Any

from ._estimators import Perceptron
from ._estimators.base import import_dask_support
from ._fitting.dataset import DataSource
from ._utils.array_api import is_dask_collection

__all__ = ["MixingPerceptron"]


class MixingPerceptron(Perceptron):
    """A perceptron trained on all chunks at once, by iterative parameter mixing.

    Each chunk of rows of a Dask `X` is a shard. In a round, every shard runs one
    epoch from the shared weights. The mean of the results, weighted by the shards'
    rows, is the next round's weights (McDonald, Hall and Mann, 2010). Training stops
    after a round with no mistake.

    This is not the model that `Perceptron` learns. It depends on the chunking and on
    `random_state`, but never on the number of workers or on their timing. An `X` in
    memory is a single shard, which is `Perceptron`'s algorithm.

    The parameters and attributes are `Perceptron`'s, with rounds for epochs:

    - `max_iter` and `n_iter_` count rounds, and `partial_fit` runs one.
    - `mistakes_` has the total of all shards in each round.
    - `average=True` predicts with the mean weights over every visit on every shard.
    - `shuffle=True` reorders the rows within each shard.

    It runs on the current `dask.distributed.Client`, or on threads without one.

    Examples
    --------
    >>> import dask.array as da
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> shards = da.from_array(X[:1200], chunks=(300, -1))
    >>> model = MixingPerceptron(average=True).fit(shards, y[:1200])
    >>> round(model.score(X[1200:], y[1200:]), 2)
    0.91
    """

    def _create_source(self, X: Any, y: Any, sample_weight: Any) -> DataSource:
        if not is_dask_collection(X):
            return super()._create_source(X, y, sample_weight)
        dask = import_dask_support()
        source: DataSource = dask.DaskSource(X, y, sample_weight, dask.MixingTrainer)
        return source
