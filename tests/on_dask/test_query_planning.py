"""Lazy prediction with Dask's query planning, which must be set before its import."""

import os
import subprocess
import sys

SCRIPT = """
import dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd
from perceptron_xp import MarginPerceptron

assert da.array_expr_enabled()
X = np.random.default_rng(0).normal(size=(100, 3))
y = X.argmax(axis=1)
lazy = da.from_array(X, chunks=(30, 2))
model = MarginPerceptron().fit(lazy, da.from_array(y, chunks=30))
for rows in (lazy, lazy * 2 / 2, dd.from_pandas(pd.DataFrame(X), 3)):
    for method in (model.predict, model.decision_function):
        result = method(rows)
        assert isinstance(result, da.Array)
        np.testing.assert_array_equal(result.compute(), method(X))
print((model.predict(lazy) == y).mean().compute() == model.score(X, y))
"""


def test_lazy_prediction_equals_in_memory_prediction():
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    command = [sys.executable, "-c", SCRIPT]
    assert subprocess.check_output(command, env=environment, text=True) == "True\n"
