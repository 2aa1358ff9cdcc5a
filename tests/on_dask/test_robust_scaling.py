"""Outliers, negligible and collinear columns give the same model on Dask."""

import dask.array as da
import numpy as np
import pytest

from perceptron_xp import MarginPerceptron
from tests.test_robust_scaling import make_irregular_table


@pytest.mark.parametrize(
    "options", [{}, {"probability": True}, {"early_stopping": True}]
)
def test_chunks_train_the_in_memory_model(options):
    X, y = make_irregular_table(np.float64)
    chunks = da.from_array(X, chunks=(40, -1))
    expected, model = (
        MarginPerceptron(max_iter=2, shuffle=False, **options).fit(rows, y)
        for rows in (X, chunks)
    )
    if not options:
        expected.partial_fit(X, y)
        model.partial_fit(chunks, y)
    assert np.array_equal(model.coef_, expected.coef_)
