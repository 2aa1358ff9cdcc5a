"""The multiclass estimators: mlpack's perceptron, and the two that extend it."""

from typing import Any, NoReturn

import numpy as np
from sklearn.utils.metaestimators import available_if

from .. import _inference
from .._config import HiddenParameters, MarginParameters, MulticlassParameters
from .._utils.array_api import Array, HostArray
from .attributes import define_weight_property
from .base import BasePerceptron


def _has_probabilities(estimator: MulticlassParameters) -> bool:
    if not estimator.probability:
        raise AttributeError("Probabilities need probability=True, set before fit.")
    return True


class Perceptron(MulticlassParameters, BasePerceptron):
    """The multiclass perceptron. The defaults are mlpack's algorithm, unchanged.

    The class with the highest score is predicted, the first on a tie. On a mistake
    the predicted class loses `step * x`, and the true class gains it.

    Parameters
    ----------
    max_iter : int or "auto", default=1000
        The maximum number of epochs in one `fit`. "auto" is from 20 for a small table
        down to 6 for a large one.
    classes : array, optional
        Every class, in tie-breaking order. By default, the sorted labels,
        and then any new ones that later calls bring.
        `classes_` is sorted all the same, and all columns follow that.
    learning_rate : float, default=1.0
        A row's step size is `learning_rate * sample_weight * class_weight`.
    init : {"zeros", "random", "auto"} or function, default="zeros"
        The initial weights and biases. "random" is uniform on [0, 1). "auto" is
        zeros or, for many classes of few rows, the class means. A function is called
        as `init(n_features, n_classes, rng)` and returns `(weights, biases)`.
    update : function, optional
        Called on each mistake as `update(weights, biases, x, predicted, true, step)`,
        with indices into `classes_`, and returns `(weights, biases)`. One made with
        `numba.njit` runs at compiled speed on arrays in host memory.
    average : bool, default=False
        Predict with the mean of the weights over all row visits, which does much
        better on data that is not linearly separable.
    shuffle : bool or "once", default=False
        Visit the rows in a new order each epoch. "once" keeps one random order, which
        is faster and about as accurate.
    margin : float or "auto", default=0.0
        Also update on a row whose score gap is less than `margin` times the typical
        step size times the mean squared row norm. "auto" is 2, or 4 for two classes.
    standardize : bool, default=False
        Centre and scale the features as they are read. Sparse rows stay sparse, and
        the fitted weights apply to raw rows.
    probability : bool, default=False
        Calibrate `predict_proba` on held-out rows, at the cost of a few more fits.
        The scores and the fitted weights are then in log-odds.
    fit_intercept : bool, default=True
        Whether to learn biases.
    class_weight : dict, "balanced" or "auto", optional
        A weight for each label. "balanced" gives every class the same total. "auto"
        helps to rank a rare one of two classes, without predicting it more often.
    early_stopping : bool, default=False
        Hold some rows out, stop when accuracy on them stalls, and keep the best epoch.
    validation_fraction : float, default=0.1
        The fraction of each class that `early_stopping` holds out.
    n_iter_no_change : int, default=5
        The epochs without a better accuracy after which `early_stopping` stops.
    fill_missing : bool, default=False
        In a table, impute a missing number with the column's mean, treat a missing
        string as a category, and add a missing-value indicator as a feature. In an
        array, NaN is an error all the same.
    column_types : dict, optional
        For a table, the type of some columns, by name or index: "number", "category",
        "text", "date", a date format such as "%d/%m/%Y", or "ignore". The types of the
        other columns are inferred.
    warm_start : bool, default=False
        Make `fit` continue from the fitted model.
    random_state : int or NumPy generator, optional
        Seeds `init`, `shuffle` and the held-out rows, the same on every backend.
    engine : {"auto", "cpu", "cuda", "portable", "textbook"}, default="auto"
        The implementation. All give the same model; "auto" selects the fastest.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    weights_ : array of shape (n_features, n_classes)
    biases_ : array of shape (n_classes,)
    classes_, coef_, intercept_ : arrays
        Like the two above, in the library and on the device of the training data.
    sparse_coef_ : SciPy sparse array
        `coef_`, for a model that is too wide to show as a dense array.
    n_iter_, converged_, mistakes_, validation_scores_, engine_
        What happened in the latest `fit` or `partial_fit`.
    n_features_in_, feature_names_in_, column_types_
        The training data's columns.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> model = Perceptron().fit(X[:1200], y[:1200])
    >>> round(model.score(X[1200:], y[1200:]), 2)
    0.91
    """

    __module__ = "perceptron_xp"  # which is how a pickle names it

    @define_weight_property
    def weights_(self) -> Array:
        """The weights, with one column for each of `classes_`."""
        return self._to_training_device(self._sort_classes(self._raw_model.weights))

    @define_weight_property
    def biases_(self) -> Array:
        """The bias of each of `classes_`."""
        biases = self._sort_classes(self._raw_model.biases[None, :])[0]
        return self._to_training_device(biases)

    def _sort_classes(self, rows: HostArray) -> HostArray:
        return np.asarray(self._predictor.class_order.to_sorted_order(rows))

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """Estimate each class's probability. It needs `probability=True`.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
            As in `predict`.

        Returns
        -------
        array of shape (n_samples, n_classes)
            A column for each of `classes_`, in the library and on the device of `X`.
            A row's largest value is that of the class that `predict` returns.
        """
        return self._apply_model(_inference.predict_probabilities, X)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """Compute the logarithm of `predict_proba`. It needs `probability=True`.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
            As in `predict`.

        Returns
        -------
        array of shape (n_samples, n_classes)
            Finite even where the probability underflows to 0.
        """
        return self._apply_model(_inference.predict_log_probabilities, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # scikit-learn expects extreme class weights to give one class 87% of some very
        # noisy rows. mlpack's rule, which must stay unchanged, gives it 84%.
        tags.classifier_tags.poor_score = True
        return tags


class MarginPerceptron(MarginParameters, Perceptron):
    """An accurate linear classifier from raw data, in one call.

    It is `Perceptron` with other defaults. It standardises the features, shuffles the
    rows, learns with a margin, and predicts with the mean of its weights. Real data is
    seldom separable, so it doesn't warn when its last epoch still has updates.

    Parameters
    ----------
    max_iter : int or "auto", default="auto"
    margin : float or "auto", default="auto"
    init : str or function, default="auto"
    class_weight : dict, str or None, default="auto"
    standardize : bool, default=True
    average : bool, default=True
    shuffle : bool or "once", default="once"
    fill_missing : bool, default=True
    random_state : int or NumPy generator, default=0
        Fixed, so that two runs agree. These and all other parameters are as in
        `Perceptron`.
    solver : {"auto", "sequential", "minibatch"}, default="auto"
        How `fit` trains: one row at a time, or by matrix products of many rows, which
        fill a GPU or many cores. "auto" decides by the data's shape and the other
        parameters, so that a model is the same on every machine. `partial_fit` is
        always sequential.

    Attributes
    ----------
    solver_ : {"sequential", "minibatch"}
        The solver of the latest call. The other attributes are `Perceptron`'s.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> model = MarginPerceptron().fit(X[::2], y[::2])
    >>> round(model.score(X[1::2], y[1::2]), 2)
    0.98
    """

    __module__ = "perceptron_xp"

    @property
    def solver_(self) -> str:
        """The solver that the latest call trained with."""
        return self._history.solver

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = False
        return tags


class HiddenLayerPerceptron(HiddenParameters, MarginPerceptron):
    """`MarginPerceptron` on a hidden layer, for data that isn't linearly separable.

    The layer's units are chosen from a sample of the training rows, and then stay as
    they are. Sparse input, and the terms of sentences, bypass it. As the model is not
    linear, it has no `coef_`, and is saved only as `.npz`.

    Parameters
    ----------
    n_hidden : int or "auto", default="auto"
        The number of units. "auto" is from 256 to 4,096: more with more rows, columns
        and classes. The time to train and to predict is proportional to it.
    margin : float or "auto", default="auto"
        "auto" is from 4 down to 0.5: less with more rows and classes.
    init : {"zeros", "random"} or function, default="zeros"
        This and the other parameters are as in `MarginPerceptron`, and apply to the
        output weights. The layer always reads standardized columns.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> X, y = make_moons(1000, noise=0.1, random_state=0)
    >>> model = HiddenLayerPerceptron().fit(X[:500], y[:500])
    >>> model.score(X[500:], y[500:]) > 0.99
    True
    """

    __module__ = "perceptron_xp"

    @classmethod
    def from_weights(cls, *args: Any, **params: Any) -> NoReturn:
        """Not supported, because weights for the columns make a linear model.

        Raises
        ------
        TypeError
            Always.
        """
        raise TypeError(
            "Weights for the columns make a linear model, which has no hidden layer. "
            "Use MarginPerceptron.from_weights."
        )
