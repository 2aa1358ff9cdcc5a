"""Prequential (test-then-train) evaluation, against SGDClassifier and river."""

import time
from itertools import pairwise

import numpy as np
from scipy import sparse
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import StandardScaler, normalize

from perceptron_xp import MarginPerceptron

from .arguments import settings
from .report import Report

REQUIRED_LIBRARIES = ["river"]
SCENARIOS = "stationary", "drifting", "rescaled", "new classes"
N_CLASSES = 5


def make_dense_rows(n_rows, seed):
    """Generate 20 unscaled features, labelled by a noisy linear model."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 20))
    scores = X @ rng.normal(size=(20, N_CLASSES))
    scores += 0.5 * rng.gumbel(size=(n_rows, N_CLASSES))
    return X * rng.lognormal(size=20) + rng.normal(size=20), scores.argmax(axis=1)


def make_sparse_rows(n_rows, seed):
    """Generate normalized bags of 15 words, with a word distribution for each class."""
    rng, n_features = np.random.default_rng(seed), 2**14
    frequencies = rng.lognormal(0, 0.7, (N_CLASSES, n_features))
    frequencies /= np.arange(10, n_features + 10)
    y, words = rng.integers(0, N_CLASSES, n_rows), np.empty((n_rows, 15), np.int32)
    for label, weights in enumerate(frequencies):
        shape = np.sum(y == label), 15
        words[y == label] = rng.choice(n_features, shape, p=weights / weights.sum())
    coordinates = np.arange(n_rows, dtype=np.int32).repeat(15), words.ravel()
    X = sparse.csr_array((np.ones(words.size), coordinates), (n_rows, n_features))
    return normalize(X), y


def make_stream(scenario, make_rows, n_rows, seed):
    """Generate a stream whose distribution changes at the midpoint, by `scenario`."""
    X, y = make_rows(n_rows, seed)
    is_second_half = np.arange(n_rows) >= n_rows // 2
    if scenario == "drifting":
        y = np.where(is_second_half, (y + 1) % N_CLASSES, y)
    elif scenario == "rescaled":
        X = sparse.diags_array(np.where(is_second_half, 1000.0, 1.0)) @ X
    elif scenario == "new classes":
        row_indices = np.flatnonzero(is_second_half | (y < N_CLASSES - 2))
        X, y = X[row_indices], y[row_indices]
    return X, y


def run_margin_perceptron(batches):
    """Yield the predictions for each batch after the first, before training on it."""
    model = MarginPerceptron().partial_fit(*batches[0])
    for X, y in batches[1:]:
        yield model.predict(X)
        model.partial_fit(X, y)


def run_sgd_classifier(batches):
    """Dense rows are standardized incrementally. The classes must be declared."""
    model, scaler = SGDClassifier(random_state=0), StandardScaler()
    for i, (X, y) in enumerate(batches):
        X_scaled = X if sparse.issparse(X) else scaler.partial_fit(X).transform(X)
        if i:
            yield model.predict(X_scaled)
        model.partial_fit(X_scaled, y, classes=None if i else range(N_CLASSES))


def run_river(batches):
    """Run softmax regression, one row at a time."""
    from river import linear_model, optim, preprocessing

    is_text = sparse.issparse(batches[0][0])
    model = linear_model.SoftmaxRegression(optim.SGD(0.5 if is_text else 0.01))
    model = model if is_text else preprocessing.StandardScaler() | model
    for i, (X, y) in enumerate(batches):
        rows = to_dicts(X)
        if i:
            yield [model.predict_one(row) for row in rows]
        for row, label in zip(rows, y.tolist(), strict=True):
            model.learn_one(row, label)


def to_dicts(X):
    X = sparse.csr_array(X)
    columns, values = X.indices.tolist(), X.data.tolist()
    spans = (slice(*bounds) for bounds in pairwise(X.indptr))
    return [dict(zip(columns[span], values[span], strict=True)) for span in spans]


def evaluate_learner(run_learner, X, y, batch_size):
    """Return the prequential accuracy in percent, and the microseconds per batch."""
    starts = range(0, len(y), batch_size)
    batches = [(X[i : i + batch_size], y[i : i + batch_size]) for i in starts]
    start = time.perf_counter()
    predictions = list(run_learner(batches))
    seconds = time.perf_counter() - start
    accuracy = np.mean(np.concatenate(predictions) == y[batch_size:])
    return 100 * accuracy, 1e6 * seconds / len(batches)


def compare_learners(X, y):
    learners = run_margin_perceptron, run_sgd_classifier, run_river
    results = [evaluate_learner(learner, X, y, 50) for learner in learners]
    accuracies, times = zip(*results, strict=True)
    columns = "perceptron_xp, %", "SGDClassifier, %", "river, %"
    row = dict(zip(columns, accuracies, strict=True))
    return row | {"50 rows, µs": times[0], "speed-up": min(times[1:]) / times[0]}


def measure_single_row_latency(X, y):
    """Return the microseconds per call, after training on half of the rows."""
    half, row = len(y) // 2, {}
    model = MarginPerceptron().partial_fit(X[:half], y[:half])
    batches = [(X[i : i + 1], y[i : i + 1]) for i in range(half, len(y))]
    for column, function in (
        ("predict, µs", lambda X, y: model.predict(X)),
        ("partial_fit, µs", model.partial_fit),
    ):
        start = time.perf_counter()
        for batch in batches:
            function(*batch)
        row[column] = 1e6 * (time.perf_counter() - start) / len(batches)
    row["alternating, µs"] = evaluate_learner(run_margin_perceptron, X, y, 1)[1]
    return row


def run_suite(tiny):
    n_rows, seed = 400 if tiny else 40_000, settings.seed
    with Report(settings.output, "streams") as report:
        for name, make_rows in ("dense", make_dense_rows), ("sparse", make_sparse_rows):
            for scenario in SCENARIOS:
                row = compare_learners(*make_stream(scenario, make_rows, n_rows, seed))
                report.add_row("Batches of 50", {"stream": f"{name}, {scenario}"} | row)
            if name == "sparse":  # 2**20 is HashingVectorizer's default n_features
                X, y = make_rows(n_rows // 4, seed)
                X.resize(len(y), X.shape[1] if tiny else 2**20)
                row = compare_learners(X, y)
                report.add_row("Batches of 50", {"stream": "2^20 features"} | row)
            row = measure_single_row_latency(*make_rows(n_rows // 4, seed))
            report.add_row("Single rows", {"stream": name} | row)
