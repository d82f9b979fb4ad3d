"""Build the user's scikit-learn estimator, seeded and unfitted.

scikit-learn is imported lazily, since loading a study imports this module.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from backtest_pipeline.config.code.importing import create_resolver, resolve_reference
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, describe_error, suggest_closest
from backtest_pipeline.models.estimator.column_names import (
    build_naming_step,
    list_column_selectors,
    reject_missing_columns,
)
from backtest_pipeline.runtime.portable.signatures import get_parameters

if TYPE_CHECKING:
    from backtest_pipeline.models.kinds.estimator import EstimatorSettings

SEED = 0

# Per estimator: the parameter that takes the quantile, and the others that select pinball loss.
_QUANTILE_LOSS = {
    "HistGradientBoostingRegressor": ("quantile", {"loss": "quantile"}),
    "GradientBoostingRegressor": ("alpha", {"loss": "quantile"}),
    "QuantileRegressor": ("quantile", {}),
    "LGBMRegressor": ("alpha", {"objective": "quantile"}),
    "XGBRegressor": ("quantile_alpha", {"objective": "reg:quantileerror"}),
}


# The statistic that a loss estimates. "count" is the mean of non-negative labels.
Loss = Literal["mean", "count", "other"]

_LOSS_PARAMETERS = ("application", "loss", "objective", "loss_function", "criterion")
_LOSS_WORDS: dict[Loss, tuple[str, ...]] = {
    "count": ("poisson", "tweedie", "gamma"),
    "other": (
        "absolute",
        "quantile",
        "huber",
        "epsilon_insensitive",
        "l1",
        "mae",
        "mape",
        "fair",
        "svr",
        "theilsen",
        "ransac",
    ),
}


class Fitter(Protocol):
    handles_missing: bool
    loss: Loss
    is_interpolating: bool  # whether training errors are near zero at any sample size

    def fit(
        self,
        matrix: Any,
        labels: Any,
        weights: Any,
        quantile: float | None = None,
        names: Sequence[str] = (),
    ) -> Any: ...


class Recorder:
    """Replaces the estimator in the audit, and records its inputs."""

    is_interpolating = False

    def __init__(self, handles_missing: bool, loss: Loss) -> None:
        self.handles_missing, self.loss = handles_missing, loss
        self._inputs: dict[str, list[np.ndarray]] = {}

    def fit(
        self,
        matrix: Any,
        labels: Any,
        weights: Any,
        quantile: float | None = None,
        names: Sequence[str] = (),
    ) -> Any:
        inputs = {"training rows": matrix, "training labels": labels, "weights": weights}
        for name, values in inputs.items():
            self._inputs.setdefault(name, []).extend([] if values is None else [values])
        return self

    def predict(self, matrix: np.ndarray) -> np.ndarray:
        self._inputs.setdefault("forecast rows", []).append(matrix)
        return 0.1 * np.tanh(np.nan_to_num(matrix).mean(axis=1))

    def get_recorded_inputs(self) -> dict[str, np.ndarray]:
        """Return the recorded arrays by name. Arrays of different widths get separate keys."""
        inputs = {}
        for name, parts in self._inputs.items():
            for n, shape in enumerate(dict.fromkeys(part.shape[1:] for part in parts)):
                same_shape = [part for part in parts if part.shape[1:] == shape]
                key = f"{name} {n + 1}" if n else name
                inputs[key] = np.concatenate(same_shape) if len(same_shape) > 1 else same_shape[0]
        return inputs


class EstimatorFactory:
    """Fits fresh clones of a model's estimator, preceded by its preprocessing steps."""

    def __init__(self, study: Study, model: EstimatorSettings, key_path: tuple[str, ...]) -> None:
        self._final = _build_estimator(study, model.estimator, model.params, "predict", key_path)
        self._steps = [
            _build_estimator(study, s.transformer, s.params, "transform", key_path)
            for s in model.steps
        ]
        self._column_selectors = list_column_selectors([*self._steps, self._final])
        self.handles_missing = all(map(_supports_missing_values, [*self._steps, self._final]))
        self.loss, self.is_interpolating = (
            _infer_loss(self._final),
            _is_interpolating_estimator(self._final),
        )
        if _is_classifier(self._final) and model.transform != "none":
            raise InputError(
                f'{study.format_config_location(*key_path, "estimator")}: "{model.estimator}" is a '
                "classifier. Use a regressor, or add `transform: none` to forecast the likeliest "
                "value."
            )
        if model.intervals == "quantile_loss" and type(self._final).__name__ not in _QUANTILE_LOSS:
            raise InputError(
                f"{study.format_config_location(*key_path, 'intervals')}: `quantile_loss` works "
                f"with {', '.join(_QUANTILE_LOSS)}. Leave it out for conformal intervals."
            )

    def fit(
        self,
        matrix: Any,
        labels: Any,
        weights: Any,
        quantile: float | None = None,
        names: Sequence[str] = (),
    ) -> Any:
        from sklearn.pipeline import make_pipeline

        final = _clone_estimator(self._final)
        if quantile is not None:
            parameter, loss_params = _QUANTILE_LOSS[type(final).__name__]
            final.set_params(**{parameter: quantile}, **loss_params)
        steps = [build_naming_step(names, self._column_selectors)] if self._column_selectors else []
        steps += map(_clone_estimator, self._steps)
        estimator = make_pipeline(*steps, final) if steps else final
        try:
            if weights is None:
                estimator.fit(matrix, labels)
            else:
                _fit_with_weights(estimator, matrix, labels, weights)
        except ValueError:  # Checked only on failure, since an earlier step may create columns.
            reject_missing_columns(names, self._column_selectors)
            raise
        return estimator


def _fit_with_weights(estimator: Any, matrix: Any, labels: Any, weights: Any) -> None:
    """Fit `estimator`, passing `weights` to its final step with or without metadata routing."""
    from sklearn import config_context, get_config
    from sklearn.pipeline import Pipeline
    from sklearn.utils.metadata_routing import get_routing_for_object

    prefix, final = "", estimator
    while isinstance(final, Pipeline):
        prefix, final = f"{prefix}{final.steps[-1][0]}__", final[-1]
    # Routing rejects `prefix`, and any weights that no `set_fit_request` has asked for.
    use_routing = (
        get_config()["enable_metadata_routing"]
        and not prefix
        and bool(get_routing_for_object(estimator).consumes("fit", ["sample_weight"]))
    )
    with config_context(enable_metadata_routing=use_routing):
        estimator.fit(matrix, labels, **{f"{prefix}sample_weight": weights})


def _build_estimator(
    study: Study, path: str, params: dict[str, Any], method: str, key_path: tuple
) -> Any:
    resolved = resolve_reference(study, path, *key_path)
    location = study.format_config_location(*key_path)
    params = create_resolver(study, *key_path).resolve_params(params)
    try:
        if isinstance(resolved, type) or not hasattr(resolved, "fit"):
            estimator = resolved(**params)
        else:
            estimator = _clone_estimator(resolved).set_params(**params) if params else resolved
        if not (hasattr(estimator, "fit") and hasattr(estimator, method)):
            raise TypeError(f"it has no fit and {method} methods")
        estimator = _clone_estimator(estimator)
        if type(estimator).__module__.startswith("sklearn.") and hasattr(
            estimator, "_parameter_constraints"
        ):
            estimator._validate_params()
    except Exception as error:
        valid_params = (
            list(get_parameters(resolved))
            if hasattr(resolved, "get_params") and callable(resolved)
            else []
        )
        hints = "".join(
            suggest_closest(key, valid_params) for key in params if key not in valid_params
        )
        raise InputError(
            f'{location}: cannot use "{path}" ({describe_error(error)}).{hints}'
        ) from None
    unseeded = [
        k for k, v in _get_params(estimator).items() if k.endswith("random_state") and v is None
    ]
    return estimator.set_params(**dict.fromkeys(unseeded, SEED)) if unseeded else estimator


def _clone_estimator(estimator: Any) -> Any:
    """Return an unfitted clone, or a deep copy if `estimator` has no `get_params`."""
    from sklearn.base import clone

    return clone(estimator, safe=False)


def _get_params(estimator: Any, deep: bool = True) -> dict[str, Any]:
    return estimator.get_params(deep=deep) if hasattr(estimator, "get_params") else {}


def _infer_loss(estimator: Any) -> Loss:
    """Infer the loss from the estimator's loss parameter or, without one, from its class name.

    A pipeline, search or bagging estimator has the loss of its inner estimator.
    """
    from sklearn.linear_model import TweedieRegressor
    from sklearn.pipeline import Pipeline

    if isinstance(estimator, Pipeline):
        return _infer_loss(estimator[-1])
    params = _get_params(estimator, deep=False)
    if "loss" not in params and hasattr(params.get("estimator"), "get_params"):
        return _infer_loss(params["estimator"])
    if isinstance(estimator, TweedieRegressor) and estimator.power <= 0:  # 0 is the squared loss
        return "mean"
    loss_names = [params[key] for key in _LOSS_PARAMETERS if isinstance(params.get(key), str)]
    text = " ".join([*loss_names[:1], type(estimator).__name__]).lower()
    return next(
        (loss for loss, words in _LOSS_WORDS.items() if any(w in text for w in words)), "mean"
    )


def _is_interpolating_estimator(estimator: Any) -> bool:
    """Return True for nearest neighbours, and for unlimited-depth trees with small leaves."""
    params = {key.rpartition("__")[2]: value for key, value in _get_params(estimator).items()}
    is_fully_grown = params.get("max_depth", 0) is None and params.get("min_samples_leaf", 10) < 10
    return is_fully_grown or "n_neighbors" in params


def _is_classifier(estimator: Any) -> bool:
    from sklearn.base import is_classifier

    return hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator)


def _supports_missing_values(estimator: Any) -> bool:
    from sklearn.utils import get_tags

    return hasattr(estimator, "__sklearn_tags__") and get_tags(estimator).input_tags.allow_nan
