"""The fitted attributes, which are all derived from one `FittedModel`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.exceptions import NotFittedError

from .._core.sparse_weights import SparseLinearModel
from .._core.weights import LinearModel
from .._fitted_model import FittedModel, History, Predictor
from .._utils.array_api import Array, HostArray
from .._utils.dataframes import check_column_names
from .._utils.labels import select_label_context

_MAX_LISTED_WEIGHTS = 2**22
"""`dir` omits a larger model's weights, since notebooks read all that it lists."""
_WEIGHT_ATTRIBUTES = (
    "coef_",
    "sparse_coef_",
    "intercept_",
    "weights_",
    "biases_",
    "bias_",
)
_MAX_GENERATED_NAMES = 2**16

if TYPE_CHECKING:
    define_weight_property = property
else:

    def define_weight_property(getter: Callable[[Any], Any]) -> property:
        """Return a read-only property whose error says how to set weights."""

        def reject_assignment(self: Any, value: object) -> None:
            raise TypeError(
                f"{getter.__name__} can't be assigned. To set weights, make the model "
                f"with {type(self).__name__}.from_weights(weights, biases, classes)."
            )

        return property(getter, reject_assignment)


class FittedAttributes:
    """The mixin that gives every estimator its fitted attributes."""

    _fitted_model: FittedModel | None = None

    def _get_fitted_model(self) -> FittedModel:
        if self._fitted_model is None:
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted yet. Call fit first."
            )
        return self._fitted_model

    @property
    def _predictor(self) -> Predictor:
        return self._get_fitted_model().predictor

    @property
    def _history(self) -> History:
        return self._get_fitted_model().history

    @property
    def _raw_model(self) -> LinearModel:
        return self._predictor.get_raw_model()

    def _to_training_device(self, values: HostArray) -> Array:
        """Return `values` where the training data was: read-only, or else a copy."""
        view = values.view()
        view.setflags(write=False)
        return self._get_fitted_model().context.to_device(view)

    def _to_sklearn_layout(self, rows: HostArray) -> HostArray:
        return np.asarray(self._predictor.class_order.to_sklearn_layout(rows))

    def __dir__(self) -> list[str]:
        names = set(object.__dir__(self))
        fitted_model = self._fitted_model
        if fitted_model and fitted_model.state.weights.model.size > _MAX_LISTED_WEIGHTS:
            names.difference_update(_WEIGHT_ATTRIBUTES, ["_raw_model"])
        return [name for name in names if hasattr(self, name)]

    @property
    def classes_(self) -> Array:
        """The labels, sorted. The columns of every result follow them."""
        fitted_model = self._get_fitted_model()
        labels = fitted_model.class_order.sorted_labels
        return select_label_context(labels, fitted_model.context).to_device(labels)

    @define_weight_property
    def coef_(self) -> Array:
        """The weights, of shape (n_classes, n_features). Two classes have one row."""
        weights = self._to_sklearn_layout(self._raw_model.weights)
        return self._to_training_device(weights.T)

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a SciPy CSR array, which is never too large to read."""
        from scipy import sparse

        model = SparseLinearModel.from_model(self._raw_model)
        flat_indices, weights = model.get_entries()
        coordinates = np.divmod(flat_indices, model.n_classes)
        parameters = sparse.csc_array((weights, coordinates), model.shape)
        class_order = self._predictor.class_order
        if model.n_classes == 2:
            parameters = class_order.to_sklearn_layout(parameters)
        else:
            parameters = parameters[:, class_order.sort_order]
        coefficients = parameters.T[:, :-1]
        coefficients.eliminate_zeros()
        return coefficients

    @define_weight_property
    def intercept_(self) -> Array:
        """The biases that go with `coef_`."""
        biases = self._to_sklearn_layout(self._raw_model.biases[None, :])[0]
        return self._to_training_device(biases)

    @property
    def n_iter_(self) -> int:
        """The number of epochs that the latest call ran."""
        return len(self._history.mistakes)

    @property
    def converged_(self) -> bool:
        """Whether the latest call's last weights classified every training row right.

        With `average` or `early_stopping` other weights predict, and those may not.
        """
        return self._history.stop_reason == "converged"

    @property
    def mistakes_(self) -> HostArray:
        """The number of mistakes in each epoch of the latest call, in NumPy."""
        return self._history.mistakes

    @property
    def validation_scores_(self) -> HostArray:
        """With `early_stopping`, the validation accuracy after each epoch."""
        if (scores := self._history.validation_scores) is None:
            raise AttributeError("validation_scores_ needs early_stopping=True.")
        return scores

    @property
    def engine_(self) -> str | None:
        """The engine that the latest call trained on."""
        return self._history.engine

    @property
    def n_features_in_(self) -> int:
        """The number of columns of the training data."""
        state = self._get_fitted_model().state
        return state.schema.n_columns if state.schema else state.n_features

    @property
    def feature_names_in_(self) -> HostArray:
        """The training table's column names, if they were all strings."""
        schema = self._get_fitted_model().state.schema
        names = schema.names if schema else None
        if names is None or not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs columns named with strings.")
        return np.array(names, object)

    @property
    def column_types_(self) -> dict[str | int, str]:
        """The type of each column of the training table, as in `column_types`."""
        if (schema := self._get_fitted_model().state.schema) is None:
            raise AttributeError("column_types_ needs a model trained on a table.")
        return schema.get_type_names()

    def get_feature_names_out(self, input_features: Any = None) -> HostArray:
        """Return each feature's name, such as "age", "colour=red" or "text:refund".

        Parameters
        ----------
        input_features : array of str, optional
            The column names. By default the training table's, or else x0, x1 and so
            on, which are generated for at most 65,536 columns.

        Returns
        -------
        NumPy array of str of shape (n_features,)
            In the order of the columns of `coef_`.
        """
        schema, names = self._predictor.schema, None
        if input_features is not None:
            names = tuple(map(str, input_features))
            check_column_names(names, schema.names)
            if len(names) != schema.n_columns:
                raise ValueError(
                    f"input_features has {len(names)} names, but the model has "
                    f"{schema.n_columns} columns. Give one for each."
                )
        elif schema.names is None and schema.n_columns > _MAX_GENERATED_NAMES:
            # scikit-learn calls this method to display a model in a notebook.
            raise ValueError(
                f"The model's {schema.n_columns:,} columns have no names, and at most "
                f"{_MAX_GENERATED_NAMES:,} are generated. Pass input_features."
            )
        return np.array(schema.get_feature_names(names), object)
