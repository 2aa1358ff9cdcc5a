"""The portable engine's loops, error bound and matmuls, interpreted and compiled."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from scipy.sparse import csr_array

from benchmarks.workloads import (
    make_linear_dataset,
    make_ngram_dataset,
    with_outlier_feature,
)
from perceptron_xp import MarginPerceptron, Perceptron
from perceptron_xp._engines import cost_model, jit_runtime
from perceptron_xp._engines.jit_runtime import JitRuntime
from perceptron_xp._engines.portable import loops, matmul, prediction, sparse, training
from perceptron_xp._utils.array_api import ArrayContext, to_host

from . import hard_cases, reference
from .backends import get_selected_backends
from .cases import (
    assert_same_bits,
    assert_same_model,
    check_multiclass,
    check_partial_fit,
    check_sign_perceptron,
    ignore_convergence_warnings,
    make_margin_case,
    make_random_case,
)
from .test_hard_cases import find_mismatches

pytestmark = ignore_convergence_warnings
DTYPES = (np.float32, np.float64)


def parametrize_backends(*variants):
    """Run a test with the portable engine on each of `variants` that is selected."""
    selected = [b for b in get_selected_backends() if b.variant in variants]
    return pytest.mark.parametrize(
        "backend", [b for b in selected if b.engine == "portable"], ids=str
    )


@pytest.fixture
def plain_tier(monkeypatch):
    """Run the portable engine's loops in the interpreter."""
    monkeypatch.setattr(JitRuntime, "select_tier", lambda self, *_: self.plain_tier)


@pytest.fixture(params=["plain", "compiled"])
def each_tier(request, monkeypatch):
    """Run the portable engine's loops in the interpreter, then compiled."""

    def select_compiled_tier(self, costs, work_ratio=1):
        tier = list(costs)[-1]
        tier.engine = tier.load_engine()
        return tier

    if request.param == "plain":
        request.getfixturevalue("plain_tier")
    else:
        monkeypatch.setattr(jit_runtime, "RUNTIME", JitRuntime())
        monkeypatch.setattr(JitRuntime, "select_tier", select_compiled_tier)


def is_failing(check, *args):
    try:
        check(*args)
    except AssertionError:
        return True
    return False


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, csr_array])
def test_any_block_and_batch_size_matches_the_reference(monkeypatch, convert):
    for seed in range(36):
        rng, dtype = np.random.default_rng(seed), DTYPES[seed // 2 % 2]
        for module, name, values in (
            (training, "_ROWS_PER_BLOCK", [1, 7, 96]),
            (training, "_CHUNK_ELEMENTS", [0, 2**11, 2**18]),
            (training, "_EXTRA_CACHE_BYTES", [0, 2**26]),
            (sparse, "MAX_WORKING_SET_ELEMENTS", [2**6, 2**22]),
            (sparse, "_MAX_CHUNK_ENTRIES", [2**7, 2**20]),
        ):
            monkeypatch.setattr(module, name, int(rng.choice(values)))
        make_case = (make_random_case, make_margin_case)[seed % 2]
        d = rng.choice([1, 3, 8, 21])
        check = check_multiclass if seed % 5 else check_partial_fit
        check(make_case(seed, dtype, 40, d=d), convert, "portable")
        check_sign_perceptron(
            make_random_case(seed, dtype, 30, k=2, d=d), convert, "portable"
        )


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("dtype", ["u1", ">f8", "f2", "i8", "?"])
def test_other_dtypes_match_their_float_copy(monkeypatch, dtype):
    monkeypatch.setattr(training, "_EXTRA_CACHE_BYTES", 2**14)
    X, y = make_linear_dataset(300, 9, 4, noise=0.1)
    X = abs(X * 3).astype("i8").astype(dtype)
    expected = MarginPerceptron(3, engine="portable").fit(
        X.astype("f4" if dtype == "f2" else "f8"), y
    )
    assert_same_model(MarginPerceptron(3, engine="portable").fit(X, y), expected)


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize(
    "generator",
    hard_cases.CASE_GENERATORS[:-1],
    ids=lambda generator: generator.__name__,
)
def test_hard_cases_match_the_reference(generator):
    assert not find_mismatches(generator, ["portable"], stride=11)


@pytest.mark.usefixtures("each_tier")
def test_error_bound_needs_the_block_update_term(monkeypatch):
    def count_mistakes():
        """Each update rounds to zero, but its score correction rounds to one ULP."""
        initial = np.array([[2.0**24 + 1026, 2.0**24 + 1024]]), np.zeros(2)
        options = {"classes": [0, 1], "learning_rate": 0.99 / 1536}
        model = Perceptron(1, init=lambda *_: initial, engine="portable", **options)
        return model.fit(np.full((96, 1), 1536, "f4"), np.ones(96, int)).mistakes_[0]

    assert count_mistakes() == 96
    compute_factor = training.compute_gap_factor
    monkeypatch.setattr(
        training,
        "compute_gap_factor",
        lambda model, d, rows: compute_factor(model, d, rows // 3),
    )
    assert count_mistakes() < 96


def check_score_gaps(d=4000, dtype=np.float32, margin=0):
    """Check score gaps that differ from `margin` by 1e-9 to 1e-2 of the score."""
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, d).astype(dtype)
    size = float(x @ x + 1)
    for gaps in np.geomspace(1e-9, 1e-2, 15) * [[1], [-1]] * size:
        for gap in gaps:
            weights = np.column_stack([x, x * (1 + margin + gap / size)])
            initial = weights.astype(dtype), np.array([1, 1 + margin], dtype)
            options = {"init": lambda *_, initial=initial: initial, "classes": [0, 1]}
            model = Perceptron(0, margin=margin, engine="portable", **options)
            X = x[None]
            expected = reference.compute_scores(X, *initial).argmax()
            assert int(model.fit(X, [1]).predict(X)[0]) == expected
            model.set_params(max_iter=1).fit(X, [1])
            statistics = model._fitted_model.state.statistics
            absolute_margin = margin and margin * statistics.mean_squared_norm
            result = reference.train_multiclass(
                X, [1], *initial, [[0]], margin=absolute_margin
            )
            assert model.mistakes_.tolist() == result.mistakes


@pytest.mark.usefixtures("each_tier")
def test_error_bound_needs_the_matmul_term(monkeypatch):
    """A fake BLAS lowers the top score by 90% of a running sum's error bound."""

    def multiply_with_worst_error(self, left, right):
        exact = left.astype(float) @ right
        error = 0.9 * len(right) * 2.0**-24 * exact
        return np.float32(exact + np.where(exact == exact.max(), -error, error))

    monkeypatch.setattr(
        training.BlockTrainer, "_multiply_to_host", multiply_with_worst_error
    )
    check_score_gaps()
    compute_factor = training.compute_gap_factor
    monkeypatch.setattr(
        training,
        "compute_gap_factor",
        lambda model, d, rows: compute_factor(model, d // 4, rows),
    )
    assert is_failing(check_score_gaps)


def check_near_the_margin(dtype):
    """Check single rows whose score gap is within a few ULPs of the margin."""
    rng = np.random.default_rng(0)
    for _ in range(60):
        x, margin = rng.normal(size=(1, 7)).astype(dtype), rng.choice([0.1, 1, 300])
        weights = rng.normal(size=(7, 2)).astype(dtype)
        options = {"margin": margin, "classes": [0, 1], "engine": "portable"}
        statistics = Perceptron(0, **options).fit(x, [1])._fitted_model.state.statistics
        absolute_margin, scores = margin * statistics.mean_squared_norm, x[0] @ weights
        score_gap = absolute_margin * (1 + rng.integers(-2, 3) * np.finfo(dtype).eps)
        initial = weights, np.array([0, scores[0] - scores[1] + score_gap], dtype)
        model = Perceptron(1, init=lambda *_, initial=initial: initial, **options).fit(
            x, [1]
        )
        expected = reference.train_multiclass(
            x, [1], *initial, [[0]], margin=absolute_margin
        )
        assert model.mistakes_.tolist() == expected.mistakes


@pytest.mark.usefixtures("each_tier")
@pytest.mark.parametrize("dtype", DTYPES)
def test_error_bound_covers_the_margin(monkeypatch, dtype):
    check_near_the_margin(dtype)
    check_score_gaps(20, dtype, margin=50)
    monkeypatch.setattr(training, "compute_gap_factor", lambda *_: 1e-30)
    assert is_failing(check_near_the_margin, dtype)


def has_margin_overflow(score):
    options = {"classes": [0, 1], "engine": "portable"}
    initial = np.array([[0, score / 2**50]]), np.zeros(2)
    largest = float(np.finfo("f4").max) / 2**100
    model = Perceptron(1, margin=largest, init=lambda *_: initial, **options)
    try:
        model.fit(np.float32([[2**50]]), [1])
    except ValueError as error:
        return "overflow" in str(error)
    return False


@pytest.mark.usefixtures("each_tier")
def test_margin_overflow_matches_the_reference():
    assert has_margin_overflow(-1.1e31)
    assert not has_margin_overflow(-0.9e31)


@pytest.mark.usefixtures("plain_tier")
def test_margin_overflow_is_missed_with_a_larger_safe_magnitude(monkeypatch):
    monkeypatch.setattr(loops, "SAFE_MAGNITUDE", 1e32)
    assert not has_margin_overflow(-1.1e31)


@pytest.mark.usefixtures("plain_tier")
def test_predictions_fail_without_the_error_bound(monkeypatch):
    def check_predictions():
        rng = np.random.default_rng(0)
        X, weights = (rng.integers(-3, 4, s) / 10 for s in ((2000, 5), (5, 3)))
        model = Perceptron.from_weights(np.float32(weights), np.zeros(3), range(3))
        expected = reference.compute_scores(X, np.float32(weights), np.zeros(3, "f4"))
        actual = model.set_params(engine="portable").predict(X)
        np.testing.assert_array_equal(actual, expected.argmax(axis=1))

    check_predictions()
    monkeypatch.setattr(prediction, "compute_error_factor", lambda *_: 1e-30)
    assert is_failing(check_predictions)


@pytest.mark.usefixtures("plain_tier")
def test_training_rarely_needs_the_reference_score(monkeypatch):
    near_tie_calls, original = [], loops.resolve_near_tie
    monkeypatch.setattr(
        loops,
        "resolve_near_tie",
        lambda *args: near_tie_calls.append(1) or original(*args),
    )
    X, y = make_linear_dataset(1000, 300, 20, noise=0.1, dtype=np.float32)
    model = MarginPerceptron(3, engine="portable").fit(X, y)
    assert 0 < len(near_tie_calls) < model.mistakes_.sum() / 20


@pytest.mark.usefixtures("plain_tier")
def test_prediction_with_outlier_feature_rarely_needs_the_reference_score(monkeypatch):
    X, y = make_linear_dataset(1000, 60, 10, noise=0.05, dtype=np.float32)
    X = with_outlier_feature(X, 0.04)
    row_counts, original = [], prediction.compute_reference_scores
    model = Perceptron(1, engine="portable").fit(X, y)
    monkeypatch.setattr(
        prediction,
        "compute_reference_scores",
        lambda *args: row_counts.append(len(args[1])) or original(*args),
    )
    model.predict(X)
    assert sum(row_counts) < len(X) / 10


@pytest.mark.usefixtures("each_tier")
def test_large_hashed_model_stays_sparse(monkeypatch):
    monkeypatch.setattr(sparse, "MAX_WORKING_SET_ELEMENTS", 2**16)
    X, y = make_ngram_dataset(200, 2**33, n_classes=100)
    X_compact = np.unique(X.indices, return_inverse=True)[1]
    X_compact = csr_array((X.data, X_compact, X.indptr))  # integer sums are exact
    model = Perceptron(2, engine="portable")
    expected = model.fit(X_compact, y).decision_function(X_compact)
    tracemalloc.start()
    try:
        actual = model.fit(X, y).decision_function(X)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert_same_bits(actual, expected)


@pytest.mark.usefixtures("each_tier")
def test_weight_updated_to_zero_overrides_its_previous_value():
    X, model = csr_array(np.eye(300)), Perceptron(engine="portable", classes=[0, 1])
    model.set_params(fit_intercept=False).partial_fit(X, np.ones(300, int))
    model.partial_fit(X[:1], [0])
    assert model.weights_[:2].tolist() == [[0, 0], [-1, 1]]


def truncate_to_bfloat16(values):
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def compare_on_decision_boundary(convert):
    """Return whether training and prediction match the reference on near-ties."""
    rng = np.random.default_rng(0)
    weights, X = rng.normal(size=(2, 2)).astype("f4"), rng.normal(size=(300, 2))
    weight_difference = weights[:, 0] - weights[:, 1]
    X = np.float32(
        X
        - np.outer(
            X @ weight_difference,
            weight_difference / (weight_difference @ weight_difference),
        )
    )
    initial, y = (weights, np.zeros(2, "f4")), rng.integers(2, size=300)
    model = Perceptron(
        1, init=lambda *_: initial, learning_rate=1e-20, engine="portable"
    )
    model.fit(convert(X), y)
    expected = reference.train_multiclass(
        X, y, *initial, [range(300)], np.full(300, 1e-20)
    )
    scores = reference.compute_scores(X, expected.weights, expected.biases)
    return (
        model.mistakes_.tolist() == expected.mistakes,
        np.array_equal(to_host(model.predict(convert(X))), scores.argmax(axis=1)),
    )


@parametrize_backends("strict:no_float64")
@pytest.mark.usefixtures("plain_tier")
def test_results_are_exact_if_matmul_truncates_to_bfloat16(backend, monkeypatch):
    def multiply_in_bfloat16(left, right):
        factors = (truncate_to_bfloat16(np.from_dlpack(part)) for part in (left, right))
        return backend.to_array(np.matmul(*factors))

    monkeypatch.setattr(
        type(backend.to_array([0.0])), "__matmul__", multiply_in_bfloat16
    )
    monkeypatch.setattr(training, "_ROWS_PER_BLOCK", 4)
    assert compare_on_decision_boundary(backend.to_array) == (True, True)
    for seed in range(9):
        check_multiclass(
            make_margin_case(seed, np.float32, 30, d=9), backend.to_array, "portable"
        )
    monkeypatch.setattr(matmul, "_SPLIT_ROUNDINGS", 0)
    assert compare_on_decision_boundary(backend.to_array) == (False, False)


@parametrize_backends("torch")
@pytest.mark.usefixtures("plain_tier")
def test_results_are_exact_under_autocast_without_float64(backend, monkeypatch):
    import torch

    for module in training, prediction:
        monkeypatch.setattr(module, "is_on_cpu", lambda X: False)
    monkeypatch.setattr(
        ArrayContext, "supports_dtype", lambda self, dtype: dtype != np.float64
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert compare_on_decision_boundary(backend.to_array) == (True, True)


@parametrize_backends("strict:device1", "strict:no_float64")
@pytest.mark.usefixtures("plain_tier")
def test_wide_model_synchronizes_at_most_twice_per_block(backend, monkeypatch):
    for name in ("_WIDE_CLASSES", "_WIDE_WEIGHTS", "_WIDE_ROWS"):
        monkeypatch.setattr(cost_model, name, 20)
    X, y = make_linear_dataset(5 * 96, 30, 20, noise=0.5, dtype=np.float32)
    X_device, calls = backend.to_array(X), Counter()

    def count_calls(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **k: calls.update([name]) or original(*args, **k)
        )

    synchronizing_methods = [
        "__dlpack__",
        "__bool__",
        "__int__",
        "__index__",
        "__float__",
    ]
    for name in [*synchronizing_methods, "__matmul__"]:
        count_calls(type(X_device), name)
    count_calls(ArrayContext, "to_device_owned")
    model, n_blocks = Perceptron(4).fit(X_device, y), 4 * 5
    assert model.engine_ == "portable"
    assert model.mistakes_.sum() > 40 * n_blocks
    assert calls["__matmul__"] == n_blocks + 5  # the Gram matrices are cached
    assert (
        n_blocks <= sum(calls[name] for name in synchronizing_methods) <= 2 * n_blocks
    )
    assert n_blocks <= calls["to_device_owned"] <= 2 * n_blocks
    assert_same_model(model, Perceptron(4, engine="portable").fit(X, y))
