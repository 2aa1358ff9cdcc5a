"""Unusual X gives the result of its canonical copy, or raises a descriptive error."""

import numpy as np
import pytest
from scipy import sparse

from perceptron_xp import Perceptron
from perceptron_xp._utils.array_api import get_array_context, to_host

from . import reference
from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_noisy_dataset,
)

pytestmark = ignore_convergence_warnings
parametrize_engines = pytest.mark.parametrize("engine", ["cpu", "portable"])


def assert_equivalent_input(unusual, canonical, y, engine):
    model, expected = (
        Perceptron(3, engine=engine).fit(unusual, y),
        Perceptron(3, engine="cpu").fit(canonical, y),
    )
    assert_same_model(model, expected)
    assert_same_bits(model.predict(unusual), expected.predict(canonical))
    assert_same_bits(
        model.decision_function(unusual), expected.decision_function(canonical)
    )


def make_unaligned(X):
    records = np.zeros(X.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = X
    return records["value"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "rows reversed": lambda X: X[::-1].copy()[::-1],
    "columns reversed": lambda X: X[:, ::-1].copy()[:, ::-1],
    "every other column": lambda X: X.repeat(2, axis=1)[:, ::2],
    "every other row": lambda X: X.repeat(2, axis=0)[::2],
    "unaligned": make_unaligned,
    "big-endian": lambda X: X.astype(">f8"),
    "long double": lambda X: X.astype(np.longdouble),
    "objects": lambda X: X.astype(object),
    "lists": np.ndarray.tolist,
    "nothing masked": lambda X: np.ma.masked_array(X, np.zeros(X.shape, bool)),
}


@parametrize_engines
@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_layout_does_not_change_results(layout, engine):
    X, y = make_noisy_dataset(70, 37)
    unusual = LAYOUTS[layout](X / 10)
    assert_equivalent_input(unusual, X / 10, y, engine)
    np.testing.assert_array_equal(unusual, X / 10)


@parametrize_engines
@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "i8", "u8", ">i2", "f2", ">f2", ">f4"]
)
def test_numpy_dtypes_are_promoted(dtype, engine):
    X, y = make_noisy_dataset(70, 19)
    unusual = ((X - 2) * 40).astype(np.int64).astype(dtype)
    promoted = np.float32 if "f" in dtype else np.float64
    assert_equivalent_input(unusual, unusual.astype(promoted), y, engine)


def test_every_float16_is_read_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    X = halves[np.isfinite(halves), None]
    identity = Perceptron(0, classes=[0, 1], init=lambda *_: ([[0, 1]], [0, 0]))
    scores = identity.set_params(engine="cpu").fit(X[:1], [0]).decision_function(X)
    np.testing.assert_array_equal(scores, X[:, 0].astype(np.float32), strict=True)
    with pytest.raises(ValueError, match="infinity at row 0"):
        identity.predict(np.array([[-np.inf]], np.float16))


@pytest.mark.long_if_slow
def test_narrow_dtypes_are_promoted_on_each_backend(backend):
    X, y = make_noisy_dataset(20)
    X_device = backend.to_array(X)
    xp = get_array_context(X_device).xp
    for name in ("uint8", "bool", "float16", "bfloat16"):
        if hasattr(xp, name):
            is_float64 = "float" not in name and np.float64 in backend.dtypes
            canonical = (X > 0 if name == "bool" else X).astype(
                "f8" if is_float64 else "f4"
            )
            assert_equivalent_input(
                xp.astype(X_device, getattr(xp, name)), canonical, y, backend.engine
            )


def test_strided_views_work_on_each_backend(backend):
    X, y = make_noisy_dataset(20)
    X = X.astype(backend.dtypes[-1])
    assert_equivalent_input(backend.to_array(X.T.copy()).T, X, y, backend.engine)
    assert_equivalent_input(
        backend.to_array(X.repeat(2, axis=1))[:, ::2], X, y, backend.engine
    )


@pytest.mark.long_if_slow(value=[np.inf])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_value_is_rejected_with_its_position(backend, value):
    X, y = make_noisy_dataset(20)
    model = Perceptron(2, engine=backend.engine).fit(backend.to_array(X), y)
    before = model._fitted_model
    X[17, 3] = value
    X, sample_weight = backend.to_array(X), np.arange(20) != 17
    calls = [
        lambda: model.fit(X, y),
        lambda: model.fit(X, y, sample_weight=sample_weight),
        lambda: model.partial_fit(X, y),
        lambda: model.predict(X),
        lambda: model.decision_function(X),
        lambda: Perceptron(0, engine=backend.engine).fit(X, y),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"(NaN|infinity) at row 17, column 3"):
            call()
    assert model._fitted_model is before


def test_score_overflow_raises(backend):
    X, y = make_noisy_dataset(20)
    for dtype in backend.dtypes:
        huge = backend.to_array(
            (X * (1e200 if dtype == np.float64 else 1e20)).astype(dtype)
        )
        model = Perceptron(2, engine=backend.engine)
        with pytest.raises(ValueError, match=r"overflow.*Scale X"):
            model.fit(huge, y)
        model.set_params(classes=[0, 1]).partial_fit(huge[:1, :], [1])
        with pytest.raises(ValueError, match=r"overflow.*Scale X"):
            model.predict(huge)


@parametrize_engines
def test_overflow_in_the_last_update_raises(engine):
    model = Perceptron(1, learning_rate=1e300, classes=[0, 1], engine=engine)
    with pytest.raises(ValueError, match="overflow"):
        model.fit([[1e300]], [1])


@parametrize_engines
@pytest.mark.parametrize("scale", [1e-60, 1e60, 1e-160, 1e18, 1e19])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_scales_beyond_float32_match_the_reference(engine, scale, fit_intercept):
    X, y = make_noisy_dataset()
    model = Perceptron(5, fit_intercept=fit_intercept, engine=engine).fit(X * scale, y)
    zeros = np.zeros((5, 3)), np.zeros(3)
    expected = reference.train_multiclass(
        X * scale, y, *zeros, [range(40)] * 5, None, fit_intercept
    )
    assert_same_bits(model.weights_, expected.weights)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones(4), r"shape is \(4,\).*reshape\(-1, 1\)"),
        (np.ones((4, 2, 2)), r"shape is \(4, 2, 2\).*reshape\(len\(X\), -1\)"),
        (np.ones((4, 2), np.complex64), "Complex data"),
        (np.ones((0, 2)), r"0 sample\(s\) \(shape=\(0, 2\)\)"),
        (np.ones((4, 0)), r"0 feature\(s\) \(shape=\(4, 0\)\)"),
        (np.ones((5, 2)), r"X has 5 rows, but y has shape \(4,\)"),
    ],
)
def test_invalid_shape_or_dtype_is_rejected(backend, X, message):
    with pytest.raises(ValueError, match=message):
        Perceptron(engine=backend.engine).fit(backend.to_array(X), [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (
            np.ma.masked_equal([[1, 2], [3, 4]], 3),
            r"masked elements, the first at \(1, 0\)",
        ),
        ([[1, 2], [3]], "X can't be read as an array"),
        ([["1", "2"], ["3", "4"]], "X must hold real numbers"),
        ([[1, None], [3, 4]], "NaN at row 0, column 1"),
    ],
)
def test_unconvertible_elements_are_rejected(X, message):
    with pytest.raises(ValueError, match=message):
        Perceptron().fit(X, [0, 1])


def test_wrong_feature_count_is_rejected_and_zero_rows_are_accepted(backend):
    X, y = make_noisy_dataset(20)
    model = Perceptron(1, engine=backend.engine).fit(backend.to_array(X), y)
    narrow, empty = backend.to_array(X[:, :4]), backend.to_array(X[:0])
    for call in (model.predict, lambda X: model.partial_fit(X, y)):
        with pytest.raises(
            ValueError, match="4 features, but Perceptron is expecting 5"
        ):
            call(narrow)
    assert model.predict(empty).shape == (0,)
    assert model.decision_function(empty).shape == (0, 3)
    assert get_array_context(model.predict(empty)) == get_array_context(empty)


def test_later_input_is_cast_to_the_models_dtype(backend):
    X, y = make_noisy_dataset(20)
    X = X / 10
    for model_dtype in backend.dtypes:
        models = [Perceptron(engine=e) for e in (backend.engine, "cpu")]
        for dtype in (model_dtype, *backend.dtypes):
            models[0].partial_fit(backend.to_array(X.astype(dtype)), y)
            models[1].partial_fit(X.astype(dtype).astype(model_dtype), y)
        assert to_host(models[0].weights_).dtype == model_dtype
        assert_same_model(*models)


def make_noncanonical_sparse(X, sparse_format, index_dtype):
    """Return X's pattern with each entry as three unsorted, mixed-scale duplicates."""
    rng = np.random.default_rng(0)
    rows, columns = (np.tile(part, 3) for part in X.nonzero())
    values = rng.normal(size=len(rows)) * 10.0 ** rng.integers(-3, 3, len(rows))
    order = rng.permutation(len(rows))
    rows, columns = rows[order].astype(index_dtype), columns[order].astype(index_dtype)
    if sparse_format == "coo":
        return sparse.coo_array((values, (rows, columns)), shape=X.shape)
    major, minor = (rows, columns) if sparse_format == "csr" else (columns, rows)
    order = np.argsort(major, kind="stable")
    count = X.shape[sparse_format == "csc"]
    indptr = np.searchsorted(major[order], np.arange(count + 1)).astype(index_dtype)
    sparse_class = sparse.csr_array if sparse_format == "csr" else sparse.csc_array
    return sparse_class((values[order], minor[order], indptr), shape=X.shape)


@parametrize_engines
@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_sparse_with_unsorted_and_duplicate_indices(sparse_format, index_dtype, engine):
    X, y = make_noisy_dataset(40, 30)
    unusual = make_noncanonical_sparse(X, sparse_format, index_dtype)
    original_data = unusual.data.copy()
    assert_equivalent_input(unusual, unusual.toarray(), y, engine)
    np.testing.assert_array_equal(unusual.data, original_data)


@pytest.mark.parametrize(
    "sparse_class", [sparse.csr_matrix, sparse.lil_array, sparse.dok_array]
)
@pytest.mark.parametrize("dtype", [bool, np.int64])
def test_other_sparse_formats_match_dense(sparse_class, dtype):
    X, y = make_noisy_dataset()
    X[5] = 0
    assert_equivalent_input(
        sparse_class(X.astype(dtype)), X.astype(dtype).astype(float), y, "cpu"
    )


def test_sparse_is_never_densified():
    n, d = 200_000, 2**21  # three terabytes if dense
    X = sparse.csr_array(
        (np.ones(n), np.arange(n) * 10, np.arange(n + 1)), shape=(n, d)
    )
    y = np.arange(n) % 2
    assert Perceptron(5).fit(X, y).score(X, y) == 1


def test_sparse_nan_and_out_of_range_index_are_rejected():
    X, y = make_noisy_dataset()
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 7, column 2"):
        Perceptron().fit(sparse.csr_array(X), y)
    invalid = sparse.csr_array(np.ones_like(X))
    invalid.indices[-1] = 5
    with pytest.raises(ValueError, match="must be < 5"):
        Perceptron().fit(invalid, y)


def replace_attributes(X, **attributes):
    for name, value in attributes.items():
        setattr(X, name, value)
    return X


def make_list_array(*rows):
    return np.array([*rows, None], object)[:-1]


OUT_OF_RANGE, ONES = np.array([0, 10**8]), np.ones(2)
INVALID_MATRICES = {
    "csc index": lambda: sparse.csc_array((ONES, OUT_OF_RANGE, [0, 1, 2]), (2, 2)),
    "csr negative": lambda: sparse.csr_array((ONES, -OUT_OF_RANGE, [0, 1, 2]), (2, 2)),
    "csr indptr": lambda: sparse.csr_array((ONES, [0, 1], [0, 10**8, 0]), (2, 2)),
    "csc indptr": lambda: sparse.csc_matrix((ONES, [0, 1], [0, 10**8, 0]), (2, 2)),
    "csr short": lambda: replace_attributes(
        sparse.eye_array(2).tocsr(), indptr=OUT_OF_RANGE
    ),
    "csr data": lambda: replace_attributes(sparse.eye_array(2).tocsr(), data=ONES[:1]),
    "coo row": lambda: replace_attributes(
        sparse.eye_array(2).tocoo(), coords=(OUT_OF_RANGE, OUT_OF_RANGE * 0)
    ),
    "coo column": lambda: replace_attributes(
        sparse.eye_array(2).tocoo(), coords=(OUT_OF_RANGE * 0, -OUT_OF_RANGE)
    ),
    "bsr": lambda: sparse.bsr_array(
        (np.ones((2, 1, 1)), OUT_OF_RANGE, [0, 1, 2]), (2, 2)
    ),
    "lil index": lambda: replace_attributes(
        sparse.eye_array(2).tolil(), rows=make_list_array([0], [10**8])
    ),
    "lil data": lambda: replace_attributes(
        sparse.eye_array(2).tolil(), data=make_list_array([1] * 10**5, [1])
    ),
    "dia": lambda: replace_attributes(sparse.eye_array(2), data=np.ones((10**5, 2))),
}


@pytest.mark.parametrize("defect", INVALID_MATRICES)
def test_invalid_sparse_matrix_is_rejected_before_native_code(defect):
    model = Perceptron().fit(np.eye(2), [0, 1])
    for call in (model.predict, lambda X: model.fit(X, [0, 1])):
        with pytest.raises(ValueError, match="X is an invalid sparse matrix"):
            call(INVALID_MATRICES[defect]())
