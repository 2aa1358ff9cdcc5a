"""scikit-learn's meta-estimators keep arrays on their device under its dispatch."""

import numpy as np
import pytest
from sklearn import config_context
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from perceptron_xp import MarginPerceptron
from perceptron_xp._utils.array_api import get_array_context, to_host


@pytest.fixture(autouse=True)
def _enable_scipy_array_api(monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")


# StandardScaler divides 0 by 0, which array-api-strict reports.
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:array_api_strict")
@pytest.mark.parametrize("has_string_labels", [False, True])
def test_search_and_cross_validation(backend, has_string_labels):
    if backend.library == "jax":
        pytest.skip("scikit-learn doesn't dispatch to JAX")
    X, y = load_wine(return_X_y=True)
    X, y = X.astype(np.float32), y.astype(str) if has_string_labels else y
    model = MarginPerceptron(2, probability=True)
    options = {"cv": 2, "scoring": "neg_log_loss", "error_score": "raise"}
    expected_scores = cross_val_score(model, X, y, **options)
    pipeline = make_pipeline(StandardScaler(), model)
    search = GridSearchCV(pipeline, {"marginperceptron__margin": [1, 2]}, **options)
    X, labels = backend.to_array(X), y if has_string_labels else backend.to_array(y)
    with config_context(array_api_dispatch=True):
        scores = cross_val_score(model, X, labels, **options)
        search.fit(X, labels)
        predictions, probabilities = search.predict(X), search.predict_proba(X)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-4)
    assert np.mean(to_host(predictions) == y) > 0.9
    for result in (probabilities, search.best_estimator_[-1].coef_):
        assert get_array_context(result) == get_array_context(X)
