"""JAX-specific behavior: sharded arrays, tracing and low-precision dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from perceptron_xp import Perceptron

from .backends import HOST_ENGINES, Backend
from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_noisy_dataset,
)
from .processes import PRELUDE, run_in_subprocess

pytestmark = ignore_convergence_warnings
X, y = make_noisy_dataset(20, 6)


def test_sharded_and_replicated_arrays_match_numpy():
    code = """
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    X, y = make_linear_dataset(40, 6, 3, dtype=np.float32)
    expected = Perceptron(2).fit(X, y)
    for mesh in Mesh(jax.devices(), "d"), jax.make_mesh((2,), ("d",)):
        for spec in P("d"), P(None, "d"), P():
            rows = jax.device_put(X, NamedSharding(mesh, spec))
            labels = jax.device_put(y, NamedSharding(mesh, P("d")))
            for engine in "auto", "portable":
                model = Perceptron(2, engine=engine).fit(rows, labels)
                for name in "predict", "decision_function":
                    actual = getattr(model, name)(rows)
                    assert actual.devices() == rows.devices()
                    assert np.array_equal(actual, getattr(expected, name)(X))
                assert model.weights_.devices() == rows.devices()
                assert model.score(rows, labels) == expected.score(X, y)
    print(len(rows.devices()))
    """
    flags = "--xla_force_host_platform_device_count=2"
    assert run_in_subprocess(code, PRELUDE, XLA_FLAGS=flags) == "2"


def test_device_without_dlpack_support_matches_numpy(monkeypatch):
    def raise_unsupported_device(array):
        raise BufferError("__dlpack__ device only supported for CPU and GPU")

    rows = jnp.asarray(X, jnp.float32)
    monkeypatch.setattr(type(rows), "__dlpack_device__", raise_unsupported_device)
    model, expected = Perceptron(2).fit(rows, y), Perceptron(2).fit(np.float32(X), y)
    assert_same_model(model, expected)
    assert_same_bits(model.decision_function(rows), expected.decision_function(X))


@pytest.mark.parametrize("library", [np, jnp], ids=["numpy", "jax"])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
@pytest.mark.parametrize("engine", HOST_ENGINES)
def test_low_precision_dtypes_match_float_input(engine, library, name):
    Backend("jax", engine).to_array(X)  # enables jax_enable_x64
    X_narrow, labels, weights = (
        library.asarray(values.astype(getattr(jnp, name))) for values in (X, y, y + 1)
    )
    X_float = X.astype(np.float32 if "float" in name else np.float64)
    model = Perceptron(2, engine=engine).fit(X_narrow, labels, weights)
    expected = Perceptron(2).fit(X_float, y, y + 1)
    assert_same_model(model, expected)
    assert model.predict(X_narrow).tolist() == expected.predict(X_float).tolist()


@pytest.mark.parametrize("trace", [jax.jit, lambda f: lambda X: jax.vmap(f)(X[None])])
def test_tracing_error_suggests_using_coef(trace):
    model = Perceptron(2).fit(X, y)
    for call in (model.predict, model.decision_function, lambda X: model.fit(X, y)):
        with pytest.raises(
            TypeError, match=r"X @ model\.coef_\.T \+ model\.intercept_"
        ):
            trace(call)(jnp.asarray(X))
