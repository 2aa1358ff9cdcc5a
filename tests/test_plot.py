"""The plots match the model's predictions and training history."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_circles
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from perceptron_xp import HiddenLayerPerceptron, Perceptron, SignPerceptron, plot

from .cases import ignore_convergence_warnings, make_noisy_dataset

pytestmark = ignore_convergence_warnings


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_loss_curve_plots_mistakes_or_losses():
    X, y = make_noisy_dataset(n_classes=2)
    model = SignPerceptron(4).fit(X, y)
    ax = plot.loss_curve(model)
    assert ax.lines[0].get_ydata().tolist() == model.mistakes_.tolist()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("epoch", "mistakes")
    model.set_params(record_loss=True).fit(X, y)
    assert plot.loss_curve(model, ax) is ax
    assert ax.lines[1].get_ydata().tolist() == model.loss_curve_.tolist()
    assert ax.get_xlabel() == "step"


def test_decision_regions_equal_predictions(backend):
    X, y = make_noisy_dataset(20, n_features=2, n_classes=4)
    X_backend = backend.to_array(X)
    model = Perceptron(2, engine=backend.engine).fit(X_backend, y)
    ax = plot.decision_boundary(model, X_backend, backend.to_array(y))
    left, right, bottom, top = ax.images[0].get_extent()
    corners = [[left, bottom], [right, bottom], [left, top], [right, top]]
    region_classes = ax.images[0].get_array()[[0, 0, -1, -1], [0, -1, 0, -1]]
    assert (
        region_classes.tolist()
        == model.set_params(engine="cpu").predict(corners).tolist()
    )
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list("0123")
    assert ax.get_xlabel() == "feature 0"


def test_vertical_decision_boundary():
    X, y = [[0, 0], [3, 0]], [0, 1]
    model = SignPerceptron(0, init=lambda *_: ([1, 0], -1)).fit(X, y)
    line = plot.decision_boundary(model, X, y).collections[0].get_paths()[0].vertices
    assert line[:, 0] == pytest.approx(1, abs=0.01)
    assert np.ptp(line[:, 1]) > 0


def test_names_are_not_parsed_as_mathtext():
    X = pd.DataFrame({r"cost $\a$": [0, 1], "b": [1, 0]})
    y = ["$1_{$", "_other"]
    ax = plot.decision_boundary(Perceptron().fit(X, y), X, y)
    ax.figure.canvas.draw()  # raises if the names are parsed as mathtext
    assert ax.get_xlabel() == r"cost $\a$"
    assert [text.get_text() for text in ax.get_legend().get_texts()] == y


def test_unsupported_models_are_rejected():
    X, y = make_noisy_dataset()
    with pytest.raises(ValueError, match="two features, but the model has 5"):
        plot.decision_boundary(Perceptron(1).fit(X, y), X, y)
    with pytest.raises(NotFittedError):
        plot.loss_curve(Perceptron())
    with pytest.raises(TypeError, match="it is a list"):
        plot.loss_curve([3, 2, 1])


def test_pipeline_decision_boundary_on_xor():
    X, y = (
        pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1]}),
        ["no", "yes", "yes", "no"],
    )
    model = make_pipeline(PolynomialFeatures(), Perceptron(classes=["yes", "no"]))
    for rows in (X, X.to_numpy()):
        ax = plot.decision_boundary(model.fit(rows, y), rows, y)
        region_classes = ax.images[0].get_array()[
            [43, 43, -43, -43], [43, -43, 43, -43]
        ]
        assert region_classes.tolist() == [0, 1, 1, 0]
    assert plot.loss_curve(model).lines[0].get_ydata()[-1] == 0


def test_hidden_layer_decision_boundary_is_nonlinear():
    X, y = make_circles(200, factor=0.3, noise=0.05, random_state=0)
    model = HiddenLayerPerceptron().fit(X, y)
    [image] = plot.decision_boundary(model, X, y).images
    left, right, bottom, top = image.get_extent()
    regions = image.get_array()
    middle_row = regions[len(regions) // 2]
    assert middle_row[[50, len(middle_row) // 2, -50]].tolist() == [0, 1, 0]
    diagonal = np.linspace([left, bottom], [right, top], len(regions))
    assert regions.diagonal().tolist() == model.predict(diagonal).tolist()


def test_validation_accuracy_is_plotted_on_second_axis():
    model = Perceptron(4, early_stopping=True, random_state=0).fit(
        *make_noisy_dataset()
    )
    _, accuracy_ax = plot.loss_curve(model).figure.axes
    assert (
        accuracy_ax.lines[0].get_ydata().tolist() == model.validation_scores_.tolist()
    )
    assert accuracy_ax.lines[0].get_xdata().tolist() == [1, 2, 3, 4]
