"""The model of a raw table is independent of its partitioning."""

import dask.dataframe as dd
import numpy as np
import pytest

from perceptron_xp import MarginPerceptron
from perceptron_xp._preprocessing import schema_inference
from perceptron_xp.distributed import MixingPerceptron

from ..cases import assert_same_bits, assert_same_model, ignore_convergence_warnings
from ..raw_tables import make_random_table


@pytest.mark.parametrize(("seed", "n_partitions"), [(0, 1), (1, 3), (2, 7), (3, 4)])
def test_model_equals_in_memory_model(monkeypatch, seed, n_partitions):
    monkeypatch.setattr(schema_inference, "MAX_SAMPLED_ROWS", 30)
    X, y = make_random_table(seed, min_columns=9)
    X.loc[:25, ["colour", "size", "day"]] = None  # missing in an entire partition
    X = X[["size", "count"]] if seed == 3 else X
    lazy = dd.from_pandas(X.assign(y=y), npartitions=n_partitions)
    expected = MarginPerceptron(3, shuffle=False).fit(X, y)
    model = MarginPerceptron(3, shuffle=False).fit(lazy[list(X)], lazy.y)
    assert_same_model(model, expected)
    scores = model.decision_function(lazy[list(X)]).compute()
    assert_same_bits(scores, expected.decision_function(X))
    assert model.score(lazy[list(X)], lazy.y) == expected.score(X, y)


@ignore_convergence_warnings
def test_mixing_perceptron_fits_raw_table():
    X, y = make_random_table(0, min_columns=9)
    lazy = dd.from_pandas(X[["text", "colour"]], npartitions=2)
    assert MixingPerceptron(20, fill_missing=True).fit(lazy, y).score(lazy, y) > 0.9


def test_error_reports_global_row_index():
    X, y = make_random_table(0)
    X["n"] = np.r_[np.arange(79).astype(str), ["oops"]]
    with pytest.raises(ValueError, match="'n' of X at row 79 "):
        MarginPerceptron().fit(dd.from_pandas(X, npartitions=4), y)
