"""Column types, and the revision of a schema, on Dask."""

import dask.dataframe as dd
import numpy as np
import pandas as pd

from perceptron_xp import MarginPerceptron

from ..cases import assert_same_model


def test_partial_fit_learns_new_categories_as_from_pandas():
    y = np.arange(60) % 2
    lazy_model, expected = (
        MarginPerceptron(shuffle=False, column_types={"code": "category"})
        for _ in range(2)
    )
    for levels, late in (("ab", np.nan), ("cd", 1.5)):
        X = pd.DataFrame({"kind": np.array(list(levels))[y], "code": 7, "late": late})
        lazy_model.partial_fit(dd.from_pandas(X, npartitions=3), y)
        expected.partial_fit(X, y)
    assert_same_model(lazy_model, expected)
    assert lazy_model.column_types_ == {
        "kind": "category",
        "code": "category",
        "late": "number",
    }
    assert lazy_model.score(X, y) == 1
