"""Metrics on any slice of the forecasts, with every model on identical rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.config.settings import to_zone
from backtest_pipeline.config.study import Study
from backtest_pipeline.errors import InputError, suggest_closest
from backtest_pipeline.evaluation.custom_metrics import compute_custom_metric, load_custom_metrics
from backtest_pipeline.evaluation.scores import format_quantile_column
from backtest_pipeline.evaluation.slicing.definitions import (
    LABEL_FUNCTIONS,
    ROW_KEYS,
    SLICES,
    label_covariate,
)
from backtest_pipeline.evaluation.slicing.levels import (
    SUM_SLICES,
    compute_metrics_by_level,
    list_sum_slice_values,
)
from backtest_pipeline.evaluation.slicing.row_groups import (
    combine_codes,
    encode_labels,
    select_scorable_rows,
)
from backtest_pipeline.ingest.table.factorization import find_distinct, to_categorical
from backtest_pipeline.metrics import Errors, compute_metric_arrays, list_metric_names, sum_by_slice

BOOLEAN_SLICES = ("peak", "holiday", "low_volume", "new_series")

By = str | Sequence[str | pd.Series]
Where = Mapping[str, Any] | None


def compute_metrics(
    forecasts: pd.DataFrame,
    study: Study,
    by: By = "model",
    where: Where = None,
    *,
    metrics: Sequence[str] | None = None,
    equal_weight: bool = False,
    covariates: pd.DataFrame | None = None,
    totals: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Return a row for each model and slice: its labels, `rows`, and the metrics.

    `where` keeps the rows whose slice has a value, or one of a list of values. With `equal_weight`,
    metrics are computed per series and then averaged.

    A model's metrics are NaN for a slice in which it failed on any row. `rows` counts the rows that
    it did forecast.
    """
    return ScoredRows(forecasts, study, covariates, totals).compute_table(
        by, where, metrics, equal_weight
    )


class ScoredRows:
    """The scorable rows of either series or sums, prepared once for many metric tables."""

    def __init__(
        self,
        forecasts: pd.DataFrame,
        study: Study,
        covariates: pd.DataFrame | None = None,
        totals: pd.DataFrame | None = None,
    ) -> None:
        if "hindsight" in forecasts:
            raise InputError("hindsight forecasts saw the future, and cannot be ranked or gated.")
        self.study, self.covariates, self._totals = study, covariates, totals
        self._sum_keys = [name for name in SUM_SLICES if name in forecasts]
        model = to_categorical(forecasts["model"])
        order = dict.fromkeys([*study.models, *model.categories])
        frame = forecasts.assign(
            model=model.set_categories(list(order)), series=to_categorical(forecasts["series"])
        )
        if self._sum_keys:
            frame = frame[~frame["closed"]]  # as for series, a closed period's 0 is trivial
            levels = dict.fromkeys(
                [*list_sum_slice_values(study)["level"], *frame["level"].unique()]
            )
            frame["level"] = pd.Categorical(frame["level"], list(levels))
        self.frame, self.unscored = select_scorable_rows(
            frame, [*ROW_KEYS, *self._sum_keys], weighted=bool(study.weight)
        )
        codes, names = self.frame["model"].array.codes, list(order)
        # A fallback row holds another model's forecast. Dropping it would favour the failed model,
        # and dropping it for all models would let one crash change every score.
        self._is_fallback = np.asarray(self.frame.get("fallback", np.zeros(len(codes))), dtype=bool)
        self._present_models = [names[code] for code in find_distinct(codes)]
        self.failed = [names[code] for code in find_distinct(codes[self._is_fallback])]
        self.models: list[str] = [name for name in self._present_models if name not in self.failed]
        """The models without any fallback row."""
        self._encoded_labels: dict[str, tuple[np.ndarray, pd.Index]] = {}

    @cached_property
    def totals(self) -> ScoredRows | None:
        return None if self._totals is None else ScoredRows(self._totals, self.study)

    @cached_property
    def errors(self) -> Errors:
        def get_column(name: str) -> np.ndarray:
            if name not in self.frame:
                raise InputError(f'the forecasts have no column "{name}". Run the study again.')
            return self.frame[name].to_numpy(dtype=float)

        quantiles = {
            level: get_column(format_quantile_column(level)) for level in self.study.quantiles
        }
        cost, weighted = self.study.cost, self.study.weight is not None
        paths = (
            self._encode_slice(name) for name in ("model", "origin", "series", *self._sum_keys)
        )
        return Errors(
            get_column("actual"),
            get_column("forecast"),
            get_column("scale"),
            quantiles,
            cost.under,
            cost.over,
            weight=get_column("weight") if weighted else None,
            squared_scale=get_column("squared_scale") if "squared_scale" in self.frame else None,
            paths=combine_codes((codes, len(levels)) for codes, levels in paths),
            share=get_column("share") if weighted else None,
        )

    @property
    def metric_names(self) -> list[str]:
        return [*list_metric_names(len(self.study.quantiles)), *self.study.metrics]

    @property
    def covariate_names(self) -> list[str]:
        return [] if self.covariates is None else list(self.covariates.columns.drop(ROW_KEYS))

    def compute_table(
        self,
        by: By = "model",
        where: Where = None,
        metrics: Sequence[str] | None = None,
        equal_weight: bool = False,
    ) -> pd.DataFrame:
        """Return the table of `compute_metrics`. A slice may also be a named Series of labels."""
        slices = {
            s if isinstance(s, str) else s.name: s for s in ([by] if isinstance(by, str) else by)
        }
        slices = slices if "model" in slices else {"model": "model"} | slices
        names = self.metric_names if metrics is None else list(metrics)
        _validate_choices("metric", names, self.metric_names)
        if not self._sum_keys and {*slices, *(where or ())} & set(SUM_SLICES):
            return self._compute_table_by_level(slices, where or {}, names, equal_weight)
        if "group" in slices:
            return self._compute_table_by_group(slices, dict(where or {}), names, equal_weight)
        rows = self.select_rows(where)
        codes, labels = self._encode_slices(slices, rows)
        if equal_weight and "series" not in slices:
            by_series = self.compute_table([*slices.values(), "series"], where, names)
            means = by_series.groupby(list(slices), sort=False, dropna=False)[names].mean()
            metric_values = {name: means[name].to_numpy() for name in names}
        else:
            metric_values = self._compute_metric_values(names, codes, self.errors[rows])
        counts = np.bincount(codes)
        failed_counts = np.bincount(codes[self._is_fallback[rows]], minlength=len(counts))
        masked_values = {
            name: np.where(failed_counts, np.nan, values) for name, values in metric_values.items()
        }
        return pd.DataFrame(labels | {"rows": counts - failed_counts} | masked_values)

    def sum_by(self, values: np.ndarray, by: str) -> pd.DataFrame:
        """Sum the per-row `values`, with a row per label of `by` and a column per model."""
        codes, labels = self._encode_slices({"model": "model", by: by}, slice(None))
        table = pd.DataFrame(labels | {"sum": sum_by_slice(codes, values)[0]})
        return table.pivot(index=by, columns="model", values="sum")[self.models]

    @cached_property
    def spans(self) -> pd.DataFrame:
        """By origin: the `first` and `last` event time, and each model's `rows` and `volume`."""
        codes, origins = self._encode_slice("origin")
        # Every model has the same rows, so use the first model's.
        rows = self.select_rows(
            {"model": self._present_models[:1]} if self._present_models else None
        )
        by_origin = self.frame["event_time"].iloc[rows].groupby(codes[rows])
        spans = by_origin.agg(first="min", last="max", rows="size")
        spans["volume"] = self.frame["actual"].iloc[rows].abs().groupby(codes[rows]).sum()
        return spans.set_axis(origins[spans.index])

    def _encode_slices(
        self, slices: Mapping[Any, str | pd.Series], rows: np.ndarray | slice
    ) -> tuple[np.ndarray, dict[Any, pd.Index]]:
        """Return the slice code of each of `rows`, and the slices' labels."""
        encoded = {name: self._encode_slice(labels) for name, labels in slices.items()}
        selected = {name: (codes[rows], levels) for name, (codes, levels) in encoded.items()}
        codes = combine_codes(
            (label_codes, len(levels)) for label_codes, levels in selected.values()
        )
        labels, count = {}, codes.max(initial=-1) + 1
        for name, (label_codes, levels) in selected.items():
            label_code_by_slice = np.empty(count, dtype=label_codes.dtype)
            label_code_by_slice[codes] = label_codes
            labels[name] = levels[label_code_by_slice]
        return codes, labels

    def select_rows(self, where: Where) -> np.ndarray | slice:
        """Return the positions of the rows that meet every condition of `where`."""
        if not where:
            return slice(None)
        mask = np.ones(len(self.frame), dtype=bool)
        for name, condition in where.items():
            requested = _to_value_list(name, condition)
            if name == "group":
                _validate_choices("group", requested, self.study.groups)
                name, requested = (
                    "series",
                    [s for group in requested for s in self.study.groups[group]],
                )
            codes, levels = self._encode_slice(name)
            mask &= self._match_labels(name, levels, requested)[codes]
        return np.flatnonzero(mask)

    def _match_labels(self, name: str, levels: pd.Index, requested: list[Any]) -> np.ndarray:
        if name in ("origin", "event_time"):
            try:
                return levels.isin(
                    [
                        to_zone(pd.Timestamp(timestamp), self.study.timezone)
                        for timestamp in requested
                    ]
                )
            except ValueError:
                raise InputError(f'write {name} as "2025-01-06 06:00", not {requested}.') from None
        # As text, because values also come from the command line and from YAML.
        texts = [str(value) for value in requested]
        if name in BOOLEAN_SLICES:
            _validate_choices(f"{name} value", map(str.lower, texts), ["true", "false"])
        if name == "model":
            _validate_choices("model", texts, self.frame["model"].cat.categories)
        flags = [text.capitalize() for text in texts if text.lower() in ("true", "false")]
        return levels.astype(str).isin(texts + flags)

    def _compute_table_by_level(
        self, slices: dict[Any, Any], where: Mapping[str, Any], names: list[str], equal_weight: bool
    ) -> pd.DataFrame:
        if self.study.has_totals and not self.totals:
            raise InputError("the results hold no totals. Run the study again.")
        tabulate_series, tabulate_sums = (
            partial(rows.compute_table, metrics=names, equal_weight=equal_weight)
            for rows in (self, self.totals or self)
        )
        conditions = {name: _to_value_list(name, condition) for name, condition in where.items()}
        return compute_metrics_by_level(
            self.study, slices, conditions, tabulate_series, tabulate_sums
        )

    def _compute_table_by_group(
        self, slices: dict[Any, Any], where: dict[str, Any], names: list[str], equal_weight: bool
    ) -> pd.DataFrame:
        """Compute each group separately, because a series may be in several."""
        if not self.study.groups:
            raise InputError("the study has no groups. Name some: `groups: {critical: [a, b]}`.")
        other_slices = [labels for name, labels in slices.items() if name != "group"]
        tables = [
            self.compute_table(other_slices, where | {"group": group}, names, equal_weight).assign(
                group=group
            )
            for group in _to_value_list("group", where.get("group", list(self.study.groups)))
        ]
        return pd.concat(tables, ignore_index=True)[[*slices, "rows", *names]]

    def _encode_slice(self, labels: str | pd.Series) -> tuple[np.ndarray, pd.Index]:
        """Return each row's label code and the ordered labels. Named slices are cached."""
        if not isinstance(labels, str):
            return encode_labels(labels)
        if labels not in self._encoded_labels:
            self._encoded_labels[labels] = encode_labels(pd.Series(self._compute_labels(labels)))
        return self._encoded_labels[labels]

    def _compute_labels(self, name: str) -> Any:
        _validate_choices("slice", [name], [*SLICES, *self.covariate_names])
        if name in LABEL_FUNCTIONS:
            return LABEL_FUNCTIONS[name](self.frame, self.study)
        return self.frame[name] if name in SLICES else label_covariate(self._covariates[name])

    @cached_property
    def _covariates(self) -> pd.DataFrame:
        assert self.covariates is not None
        known = self.covariates.astype({"series": self.frame["series"].dtype.categories.dtype})
        return self.frame[ROW_KEYS].merge(known.drop_duplicates(ROW_KEYS), on=ROW_KEYS, how="left")

    @cached_property
    def _custom_metrics(self) -> dict[str, Callable[..., Any]]:
        return load_custom_metrics(self.study)

    def _compute_metric_values(
        self, names: list[str], codes: np.ndarray, errors: Errors
    ) -> dict[str, Any]:
        if not len(codes):
            return dict.fromkeys(names, np.empty(0))
        custom_names = [name for name in names if name in self.study.metrics]
        values = compute_metric_arrays(
            [name for name in names if name not in custom_names], errors, codes
        )
        for name in custom_names:
            values[name] = compute_custom_metric(
                self.study, name, self._custom_metrics[name], errors, codes
            )
        return {name: values[name] for name in names}


def _to_value_list(name: str, condition: Any) -> list[Any]:
    values = list(condition) if isinstance(condition, list | tuple | set | range) else [condition]
    if not values:
        raise InputError(f"`where` lists no {name}. Give one or more.")
    return values


def _validate_choices(kind: str, names: Iterable[str], choices: Iterable[str]) -> None:
    choices = list(choices)
    for name in names:
        if name not in choices:
            hint = f"The choices are {', '.join(choices)}." if choices else "The study has none."
            raise InputError(f'there is no {kind} "{name}".{suggest_closest(name, choices)} {hint}')
