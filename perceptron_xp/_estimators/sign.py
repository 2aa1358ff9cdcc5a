"""The textbook binary perceptron."""

from typing import Any

from .._config import SignParameters
from .._utils.array_api import Array, HostArray
from .attributes import define_weight_property
from .base import BasePerceptron


class SignPerceptron(SignParameters, BasePerceptron):
    """The binary perceptron of the textbooks. `classes_[1]` is +1.

    It predicts +1 when `w·x + b >= 0`. When `y (w·x + b) <= 0` it adds `step * y * x`
    to `w` and `step * y` to `b`, so in training a score of zero is always a mistake.
    With `classes`, a score of zero predicts the second one that is given.

    Parameters
    ----------
    max_iter : int, default=1000
        The maximum number of epochs in one `fit`. An epoch has as many steps as rows.
    sampling : {"cyclic", "shuffle", "random"}, default="cyclic"
        Rows in order, in a new order each epoch, or drawn with replacement.
    max_steps : int, optional
        The maximum number of row visits in one call. `max_iter` applies as well.
    record_loss : bool, default=False
        Keep `max(0, -y (w·x + b))` for every step in `loss_curve_`.
    init : {"zeros", "random"} or function, default="zeros"
        As in `Perceptron`. A function is asked for one class, and may also return
        a vector and a number.
    shuffle : bool or "once", default=False
        As in `Perceptron`. True is another way to ask for `sampling="shuffle"`.
    classes, learning_rate, average, fit_intercept, class_weight, early_stopping, \
validation_fraction, n_iter_no_change, fill_missing, column_types, warm_start, \
random_state, engine, verbose
        As in `Perceptron`.

    Attributes
    ----------
    weights_ : array of shape (n_features,)
    bias_ : float
    loss_curve_ : NumPy array of shape (n_steps,)
        Only with `record_loss=True`. The other attributes are `Perceptron`'s.

    Examples
    --------
    >>> model = SignPerceptron().fit([[3, 3], [4, 3], [1, 1]], [1, 1, -1])
    >>> model.weights_, model.bias_, int(model.mistakes_.sum())
    (array([1., 1.]), -3.0, 7)
    """

    __module__ = "perceptron_xp"

    @define_weight_property
    def weights_(self) -> Array:
        """The weights, in favour of `classes_[1]`."""
        return self._to_training_device(
            self._to_sklearn_layout(self._raw_model.weights)[:, 0]
        )

    @define_weight_property
    def bias_(self) -> float:
        """The bias that goes with `weights_`."""
        return float(self._to_sklearn_layout(self._raw_model.biases[None, :])[0, 0])

    @property
    def loss_curve_(self) -> HostArray:
        """The loss at each step of the latest call, before that step's update."""
        losses = self._history.losses
        if losses is None:
            raise AttributeError("loss_curve_ needs record_loss=True.")
        return losses

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
