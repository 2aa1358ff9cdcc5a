"""`save` and `load` with file objects, mlpack's model objects and `device`."""

import gzip
import io

import numpy as np
import pytest

from perceptron_xp import MarginPerceptron, load
from perceptron_xp._utils.array_api import get_array_context, to_host

from ..cases import assert_same_bits, make_noisy_dataset

X, y = make_noisy_dataset()


@pytest.fixture(scope="module")
def model():
    return MarginPerceptron(2).fit(X, y)


def serialize_model(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


def test_file_objects_need_only_read_or_write(model):
    class Pipe:
        def write(self, data):
            self.data = data

        def read(self):
            return self.data

    model.save(pipe := Pipe())
    loaded = load(pipe)
    assert loaded.get_params() == model.get_params()
    assert_same_bits(loaded.decision_function(X), model.decision_function(X))


def test_model_starts_at_the_current_position(model, tmp_path):
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        file.write(b"header")
        model.save(file)
        assert not file.closed
    with gzip.open(tmp_path / "model.gz") as file:
        assert file.read(6) == b"header"
        assert_same_bits(load(file).coef_, model.coef_)


@pytest.mark.parametrize("suffix", [".npz", ".bin", ".json", ".xml"])
def test_name_selects_the_format_and_content_identifies_it(model, suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    with path.open("wb") as file:
        model.save(file)
    for source in (path, io.BytesIO(path.read_bytes())):
        assert_same_bits(load(source).coef_, model.coef_)


def test_errors(model):
    data = serialize_model(model)
    for source, error_type, message in [
        (io.BytesIO(data[:-40]), ValueError, "The file object is truncated"),
        (io.BytesIO(b"a,b\n1,2"), ValueError, "is not a perceptron_xp model"),
        (io.StringIO(), TypeError, "mode 'rb'"),
        (data, TypeError, "Wrap bytes in io.BytesIO"),
    ]:
        with pytest.raises(error_type, match=message):
            load(source)
    with pytest.raises(TypeError, match="mode 'wb'"):
        model.save(io.StringIO())
    for device in ("no such device", 3):
        with pytest.raises(ValueError, match=f"device={device!r} can't be used"):
            load(io.BytesIO(data), device)


def test_unrewound_file_object(model):
    model.save(file := io.BytesIO())
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        load(file)


def test_device(model, backend):
    device = None if backend.library == "numpy" else backend.to_array(X).device
    loaded = load(io.BytesIO(serialize_model(model)), device=device)
    for values in (loaded.coef_, loaded.intercept_, loaded.classes_):
        assert get_array_context(values) == get_array_context(backend.to_array(X))
    np.testing.assert_allclose(to_host(loaded.coef_), model.coef_, rtol=1e-6)
    if backend.library == "torch":
        assert (
            load(io.BytesIO(serialize_model(model)), str(device)).coef_.device == device
        )


@pytest.mark.requires_peer("mlpack")
def test_model_of_the_mlpack_binding():
    import mlpack

    result = mlpack.perceptron(
        training=X.copy(), labels=7 - y, test=X.copy(), max_iterations=5
    )
    loaded = load(result["output_model"])
    assert loaded.predict(X).tolist() == result["predictions"].ravel().tolist()
    assert loaded.max_iter == 5
    with pytest.raises(TypeError, match="output_model"):
        load(result)
    other_model = mlpack.nbc(training=X.copy(), labels=y.copy())["output_model"]
    with pytest.raises(TypeError, match="is a NBCModelType"):
        load(other_model)
