"""Concurrent training calls on one estimator lose no update."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
from sklearn.base import clone

from perceptron_xp import MarginPerceptron


def test_partial_fit_from_three_threads_keeps_every_class():
    X = np.random.default_rng(0).normal(size=(122, 4))
    model, barrier = MarginPerceptron().partial_fit(X[120:], [120, 121]), Barrier(3)

    def add_classes(first_label):
        barrier.wait()
        for label in range(first_label, first_label + 40):
            model.partial_fit(X[[label]], [label])
        return copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))

    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as executor:
            duplicates, *_ = executor.map(add_classes, [0, 40, 80])
    finally:
        sys.setswitchinterval(switch_interval)
    assert model.classes_.tolist() == list(range(122))
    for duplicate in (*duplicates, clone(model)):
        assert 200 in duplicate.partial_fit(X[:1], [200]).classes_
    assert 200 not in model.classes_
