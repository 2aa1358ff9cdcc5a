"""For `benchmarks.backends`: the time to an accuracy, beside peers on the same device.

The target is `MarginPerceptron`'s accuracy on held-out rows, less `TOLERANCE`. A peer
is given more epochs until it reaches that. Its time is that of its fastest run
that does, so the search for its hyperparameters costs it nothing.
"""

import itertools
import math
import os
import warnings
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import sklearn
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import perceptron_xp
from perceptron_xp._utils.array_api import to_host

from .timing import time_call

TOLERANCE = 0.003
EPOCH_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)
STEPS_PER_EPOCH = (32, 128)
LEARNING_RATES = (0.03, 0.1, 0.3)
"""Divided by the square root of the feature count, as the features are standardized."""


class Split(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


class Run(NamedTuple):
    seconds: float
    accuracy: float
    settings: str


def measure_estimator(name, library, split):
    """Return a `Run`, the first call's seconds, and the scores of the held-out rows."""
    fit = partial(getattr(perceptron_xp, name)().fit, split.X, split.y)
    first_seconds, _ = time_call(fit)  # which ends with a copy of the model to the host
    seconds, model = library.time_synchronized(fit)
    settings = f"{model.solver_}, {model.engine_} engine, {model.n_iter_} epochs"
    run = Run(seconds, model.score(split.X_test, split.y_test), settings)
    return run, first_seconds, to_host(model.decision_function(split.X_test[:100]))


def train_torch_loop(X, y, n_epochs, n_steps, learning_rate):
    """Train a linear probe as an expert would, and return a function that predicts.

    It has standardized features, fused AdamW, a one-cycle schedule, no data loader and,
    on a GPU, bfloat16 products.
    """
    import torch

    torch.manual_seed(0)
    sample = X[:: max(1, len(X) // 8192)]
    mean, scale = sample.mean(dim=0), 1 / sample.std(dim=0).clamp(min=1e-4)
    dtype = torch.bfloat16 if X.is_cuda else X.dtype
    features = (X - mean).mul_(scale).to(dtype)
    layer = torch.nn.Linear(
        X.shape[1], int(y.max()) + 1, device=X.device, dtype=X.dtype
    )
    torch.nn.init.zeros_(layer.weight)
    max_rate = learning_rate / math.sqrt(X.shape[1])
    optimizer = torch.optim.AdamW(layer.parameters(), max_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_rate, total_steps=n_epochs * n_steps, pct_start=0.1
    )
    for _ in range(n_epochs):
        for rows in torch.randperm(len(X), device=X.device).tensor_split(n_steps):
            with torch.autocast(X.device.type, torch.bfloat16, enabled=X.is_cuda):
                logits = layer(features[rows])
            torch.nn.functional.cross_entropy(logits, y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return lambda rows: layer((rows - mean) * scale).argmax(dim=1)


def train_logistic_regression(X, y, max_iter):
    """Fit scikit-learn's model on the device of `X`, and return its `predict`."""
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=max_iter))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return pipeline.fit(X, y).predict


def search_fastest_run(train, configurations, library, split, target, max_seconds):
    """Return the fastest `Run` that reaches `target`, or else the most accurate one.

    `configurations` has a list of keyword arguments for each epoch count, in increasing
    order. The search ends with the first list that succeeds, or after `max_seconds`.
    """

    def run_once(arguments):
        def train_and_synchronize():
            predict = train(split.X, split.y, **arguments)
            library.synchronize(None)
            return predict

        seconds, predict = time_call(train_and_synchronize)
        accuracy = np.mean(to_host(predict(split.X_test)) == to_host(split.y_test))
        settings = ", ".join(f"{key}={value}" for key, value in arguments.items())
        return Run(seconds, float(accuracy), settings)

    runs = []
    for group in configurations:
        runs += [(run_once(arguments), arguments) for arguments in group]
        if successes := [pair for pair in runs if pair[0].accuracy >= target]:
            run, arguments = min(successes, key=lambda pair: pair[0].seconds)
            return min(run, run_once(arguments))  # the first may have warmed up
        if sum(run.seconds for run, _ in runs) > max_seconds:
            break
    return max((run for run, _ in runs), key=lambda run: run.accuracy)


def iter_peers(library, split, target, max_seconds):
    """Yield (name, `Run`) for each peer that computes on the device of `library`."""
    search = partial(
        search_fastest_run,
        library=library,
        split=split,
        target=target,
        max_seconds=max_seconds,
    )
    if library.name.startswith("PyTorch"):
        grid = list(itertools.product(STEPS_PER_EPOCH, LEARNING_RATES))
        configurations = [
            [
                {
                    "n_epochs": n,
                    "n_steps": min(steps, len(split.y)),
                    "learning_rate": rate,
                }
                for steps, rate in grid
            ]
            for n in EPOCH_COUNTS
        ]
        yield "AdamW loop", search(train_torch_loop, configurations)
    if library.name == "NumPy" or library.gpu_name:
        configurations = [[{"max_iter": 2 * n}] for n in EPOCH_COUNTS]
        with (
            mock.patch.dict(os.environ, SCIPY_ARRAY_API="1"),  # which dispatch requires
            sklearn.config_context(array_api_dispatch=bool(library.gpu_name)),
        ):
            run = search(train_logistic_regression, configurations)
        yield "LogisticRegression", run


def iter_rows(host_split, estimator_names, libraries, max_peer_seconds):
    """Yield a table row for each estimator and peer. Exit if two models differ."""
    expected_scores = {}
    for library in libraries:
        split, runs = Split(*map(library.from_numpy, host_split)), {}
        for name in estimator_names:
            runs[name], first_seconds, scores = measure_estimator(name, library, split)
            if not np.array_equal(expected_scores.setdefault(name, scores), scores):
                raise SystemExit(f"{library.name}'s {name} differs from the others.")
            row = format_run(f"{library.name}, {name}", runs[name])
            yield row | {"first fit, ms": 1e3 * first_seconds}
        if ours := runs.get("MarginPerceptron"):
            target = ours.accuracy - TOLERANCE
            for name, run in iter_peers(library, split, target, max_peer_seconds):
                yield format_run(f"{library.name}, {name}", run) | {
                    "reached the target": "yes" if run.accuracy >= target else "no",
                    "speed-up": run.seconds / ours.seconds,
                }


def format_run(name, run):
    return {
        "implementation": name,
        "fit, ms": 1e3 * run.seconds,
        "accuracy, %": 100 * run.accuracy,
        "settings": run.settings,
    }
