"""The `Study` model: the complete, validated configuration of a backtest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from backtest_pipeline.config.features import Features, Holidays, get_default_season
from backtest_pipeline.config.launch import ColdStart, Gate, Holdout
from backtest_pipeline.config.levels import TOTAL, Level, check_levels, check_totals
from backtest_pipeline.config.live import Live
from backtest_pipeline.config.models import (
    AnyModel,
    ModelSettings,
    collect_forecast_columns,
    expand_models,
)
from backtest_pipeline.config.scoring import Conditions, Cost, Loss, TruthOrLatest, TruthSettings
from backtest_pipeline.config.settings import (
    Count,
    Names,
    OneOrMore,
    Settings,
    Zone,
    make_validation_error,
)
from backtest_pipeline.config.source import Source
from backtest_pipeline.config.timing.durations import Duration, Frequency
from backtest_pipeline.config.timing.horizon import MAX_HORIZON, Horizon
from backtest_pipeline.config.timing.origins import Origins
from backtest_pipeline.config.training import Training
from backtest_pipeline.errors import suggest_closest
from backtest_pipeline.metrics import list_metric_names


class Study(Settings):
    name: str = Field(min_length=1, max_length=100)
    """Names the results folder and the Dagster assets."""
    timezone: Zone
    """The zone of all times that have no offset, such as `Europe/Zurich`."""
    frequency: Frequency
    """The length of a period, such as `1 hour`, `1 business day` or `1 month`."""
    target: str
    """The column to forecast, as `source.column`."""
    sources: dict[str, Source] = Field(min_length=1)
    """The data, by name."""
    origins: Origins
    """When forecasts are made."""
    horizon: Horizon
    """How far each origin forecasts: so many periods, or a duration such as `1 day`."""
    lead: int = Field(default=0, ge=-MAX_HORIZON, le=MAX_HORIZON)
    """Periods to skip before horizon 1. Negative for a nowcast."""
    training: Training = Training()
    """Which history the models learn from."""
    exclude: Conditions = {}
    """Periods that do not train, feed no lag and are not scored: `{stock.sold_out: true}`."""
    zero_when: Conditions = {}
    """Periods that are excluded, and forecast as 0: `{daily.Open: 0}`."""
    features: Features | None = None
    """What models learn from. It replaces the defaults, unless it says `defaults: true`."""
    holidays: Holidays | None = None
    """Whose public holidays apply, such as `CH` or `CH-ZH`."""
    models: dict[str, AnyModel] = Field(min_length=1)
    """The forecasters to compare, by name."""
    baseline: str | None = None
    """The model to beat. By default the first."""
    truth: TruthOrLatest = TruthSettings()
    """Which version is the actual: `latest`, or `{settled_after: 14 days}`."""
    season: Count | None = None
    """The periods in a season, for MASE, ETS and Theta. By default 24 for hours, 7 for days, 1 for
    weeks and 12 for months."""
    quantiles: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], OneOrMore] = ()
    """The quantiles to forecast, such as `[0.1, 0.9]` for an 80% interval."""
    cost: Cost = Cost()
    """What a unit too few and a unit too many cost: `{under: 3, over: 1}`."""
    weight: str | None = None
    """What a unit is worth, as `source.column`, so that errors count in money."""
    levels: Annotated[tuple[Level, ...], OneOrMore] = ()
    """Sums over series: `[total, shops.region, [shops.region, item]]`."""
    reconcile: Literal["bottom_up", "mint"] = "bottom_up"
    """`bottom_up` adds up the series. `mint` forecasts every level and reconciles them."""
    sum_over: Annotated[tuple[Annotated[int, Field(ge=2)], ...], OneOrMore] = ()
    """Sums over the first n horizons, such as a lead time: `[7, 14]`."""
    groups: dict[str, Names] = {}
    """Named lists of series, for slices and gates."""
    metrics: dict[str, str] = {}
    """Your own, as `name: module:function`, called with the arrays `actual` and `forecast`."""
    keep: bool = False
    """Store each fold's training rows and fitted model."""
    rank_by: Loss | None = None
    """The metric that picks the best model. By default `mae`, or `cost` where its two sides
    differ."""
    holdout: Holdout | None = None
    """The final test, hidden until `backtest holdout`."""
    gates: Annotated[tuple[Gate, ...], OneOrMore] = ()
    """What a model must meet to launch. By default it must beat the baseline."""
    cold_start: ColdStart | None = None
    """Also forecast series with little or no history."""
    live: Live = Live()
    """Settings for a study whose origins have no end."""

    _file: Path | None = PrivateAttr(None)
    _lines: dict[tuple[str | int, ...], int] = PrivateAttr({})
    _objects: Mapping[str, object] = PrivateAttr({})  # given in Python, by their references

    @field_validator("frequency")
    @classmethod
    def _validate_frequency(cls, frequency: Duration) -> Duration:
        if not frequency.count:
            raise ValueError("it must be longer than zero.")
        if frequency.unit == "second" and frequency.count >= 86_400:
            raise ValueError('write a day or longer in days, such as "1 day".')
        return frequency

    @field_validator("origins")
    @classmethod
    def _apply_default_cadence(cls, origins: Origins, info: ValidationInfo) -> Origins:
        return origins.with_cadence(info.data.get("frequency"))

    @field_validator("quantiles", "sum_over")
    @classmethod
    def _sort_and_deduplicate(cls, numbers: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(numbers)))

    @field_validator("models")
    @classmethod
    def _expand_models(
        cls, models: dict[str, ModelSettings], info: ValidationInfo
    ) -> dict[str, ModelSettings]:
        return expand_models(models, info.data.get("training", Training()))

    @model_validator(mode="after")
    def _validate_evaluation_settings(self) -> Self:
        known_metrics = [*list_metric_names(len(self.quantiles)), *self.metrics]
        referenced_metrics: dict[tuple[str | int, ...], str | None] = {("rank_by",): self.rank_by}
        referenced_metrics |= {
            ("gates", n, "metric"): gate.metric for n, gate in enumerate(self.gates)
        }
        for key_path, metric in referenced_metrics.items():
            if metric in list_metric_names(2) and metric not in known_metrics:
                raise make_validation_error(
                    f"`{metric}` needs `quantiles`, such as [0.1, 0.9].", *key_path
                )
            if metric and metric not in known_metrics:
                hint = (
                    suggest_closest(metric, known_metrics)
                    or f" The choices are {', '.join(known_metrics)}."
                )
                raise make_validation_error(f'there is no metric "{metric}".{hint}', *key_path)
        for n, gate in enumerate(self.gates):
            for group in set(gate.where.get("group", ())) - self.groups.keys():
                hint = suggest_closest(group, self.groups) or " Name it under `groups`."
                raise make_validation_error(
                    f'there is no group "{group}".{hint}', "gates", n, "where"
                )
        if self.origins.last and self.live != Live():
            raise make_validation_error(
                "a live study needs `every` and `from` in place of `last`.", "origins"
            )
        if self.cold_start:
            for column in filter(None, [*self.cold_start.attributes, self.cold_start.region]):
                self._check_column(column, "cold_start")
        return self

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        self._check_column(self.target, "target")
        key_path = ("sources", self.target_source)
        if self.sources[self.target_source].available == "always":
            raise make_validation_error(
                "the target cannot be always known. State its delay.", *key_path
            )
        if self.sources[self.target_source].time is None:
            raise make_validation_error("the target's source needs a `time` column.", *key_path)
        if self.baseline is not None and self.baseline not in self.models:
            hint = suggest_closest(self.baseline, self.models)
            raise make_validation_error(f'there is no model "{self.baseline}".{hint}', "baseline")
        for reference, keys in (
            self.condition_columns | collect_forecast_columns(self.models)
        ).items():
            self._check_column(reference, *keys)
        for features_path, features in self.get_feature_blocks().items():
            for key in ("columns", "latest"):
                for column in getattr(features, key):
                    self._check_column(column, *features_path, key)
        return self

    @model_validator(mode="after")
    def _validate_totals(self) -> Self:
        check_levels(self.levels, self.sources[self.target_source].series_columns)
        for reference, key_path in self.totals_columns.items():
            self._check_column(reference, *key_path)
        check_totals(self)
        return self

    def _check_column(self, reference: str, *key_path: str) -> None:
        source, _, column = reference.partition(".")
        if not column:
            raise make_validation_error(f'write "{reference}" as source.column.', *key_path)
        if source not in self.sources:
            hint = suggest_closest(source, self.sources)
            raise make_validation_error(f'there is no source "{source}".{hint}', *key_path)

    def get_feature_blocks(self) -> dict[tuple[str, ...], Features]:
        """Return each explicit `features` block, by key path."""
        blocks = {("features",): self.features} | {
            ("models", name, "features"): model.get_feature_override()
            for name, model in self.models.items()
        }
        return {key_path: features for key_path, features in blocks.items() if features is not None}

    def has_forecasts(self, source: str, column: str = "") -> bool:
        """Return whether `source` holds a model's forecasts, and so is a feature only if
        referenced.

        For the target's source, only `column` is tested.
        """
        references = collect_forecast_columns(self.models)
        if source == self.target_source:
            return f"{source}.{column}" in references
        return any(reference.startswith(f"{source}.") for reference in references)

    def resolve_series_column(self, reference: str) -> str | None:
        """Return the target's series column that `reference` names, with or without the source
        prefix.
        """
        columns = self.sources[self.target_source].series_columns
        candidates = (reference, reference.removeprefix(f"{self.target_source}."))
        return next((name for name in candidates if name in columns), None)

    @property
    def level_attributes(self) -> list[str]:
        """The source.column names that its levels group the series by."""
        names = dict.fromkeys(name for level in self.levels for name in level)
        return [name for name in names if name != TOTAL and not self.resolve_series_column(name)]

    @property
    def totals_columns(self) -> dict[str, tuple[str, ...]]:
        """The key path of each "source.column" that `levels` and `weight` read."""
        references = {"levels": self.level_attributes, "weight": filter(None, [self.weight])}
        return {name: (key,) for key, names in references.items() for name in names}

    @property
    def totals_sources(self) -> set[str]:
        return {reference.partition(".")[0] for reference in self.totals_columns}

    @property
    def has_totals(self) -> bool:
        return bool(self.levels or self.sum_over)

    @property
    def condition_columns(self) -> dict[str, tuple[str, str]]:
        """The key path of each "source.column" in `exclude` and `zero_when`."""
        return {
            reference: (key, reference)
            for key in ("exclude", "zero_when")
            for reference in getattr(self, key)
        }

    @property
    def condition_sources(self) -> set[str]:
        """The sources of `exclude` and `zero_when`, which affect the labels and so every model."""
        return {reference.partition(".")[0] for reference in self.condition_columns}

    @property
    def target_source(self) -> str:
        return self.target.partition(".")[0]

    @property
    def target_column(self) -> str:
        return self.target.partition(".")[2]

    @property
    def baseline_model(self) -> str:
        return self.baseline or next(iter(self.models))

    @property
    def season_length(self) -> int:
        return self.season or get_default_season(self.frequency)

    @property
    def holiday_calendar(self) -> str | None:
        feature_holidays = [features.holidays for features in self.get_feature_blocks().values()]
        return next(filter(None, [self.holidays, *feature_holidays]), None)

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def directory(self) -> Path:
        """The directory against which relative paths and the user's modules are resolved."""
        return self._file.parent if self._file else Path.cwd()

    @property
    def assumptions(self) -> dict[str, str]:
        """The declared availability of each source that has one, which no audit can verify."""
        return {
            name: s.declared_availability
            for name, s in self.sources.items()
            if s.declared_availability
        }

    @property
    def ranking_metric(self) -> str:
        """`rank_by`, or else the cost if it is asymmetric, or else MAE, which ranks as WAPE
        does.
        """
        return self.rank_by or ("mae" if self.cost.under == self.cost.over else "cost")

    @property
    def exposes_sources_to_code(self) -> bool:
        """Whether user code that the study references may read any column."""
        models = self.models.values()
        functions = [
            features.function for model in models if (features := model.get_features(self))
        ]
        return any(model.reads_every_column for model in models) or any(functions)

    def remove_holdout(self) -> Self:
        """Return a copy without the holdout."""
        return self.model_copy(update={"holdout": None})

    def set_directory(self, directory: Path) -> None:
        """Resolve paths against `directory`, a copy of the user's code on a Dask worker or for the
        audit.
        """
        self._file = directory / "study.yaml"

    def format_config_location(self, *keys: str | int) -> str:
        """Return the location of `keys` for an error message, as in "study.yaml, line 9"."""
        if keys[:1] == ("models",) and keys[:2] not in self._lines:  # a candidate of a grid
            keys = ("models", str(keys[1]).partition(":")[0], *keys[2:])
        return format_key_location(self._file, self._lines, keys)


def format_key_location(
    file: Path | None, lines: dict[tuple[str | int, ...], int], keys: tuple[str | int, ...]
) -> str:
    if file is None:
        return f'The model "{keys[1]}"' if keys[1:] and keys[0] == "models" else "study"
    known_prefixes = [keys[:n] for n in range(len(keys), 0, -1) if keys[:n] in lines]
    return f"{file.name}, line {lines[known_prefixes[0]]}" if known_prefixes else file.name
