"""Aggregation levels of a study."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from backtest_pipeline.config.settings import Names, make_validation_error
from backtest_pipeline.config.timing.horizon import get_min_periods
from backtest_pipeline.errors import suggest_closest

if TYPE_CHECKING:
    from backtest_pipeline.config.study import Study

TOTAL = "total"
SERIES = "series"  # the level of the series themselves

# The grouping columns of an aggregate: the target's series columns, or source.column.
Level = Annotated[Names, Field(min_length=1)]


def format_level_name(level: Level) -> str:
    return "/".join(level)


def check_totals(study: Study) -> None:
    for reference in study.level_attributes:
        source, _, column = reference.partition(".")
        if reference == study.target or column in study.sources[source].keys:
            raise make_validation_error(
                f'"{reference}" cannot group the series. Name an attribute, or a series column of '
                "the target.",
                "levels",
            )
    if study.weight == study.target:
        raise make_validation_error("name what one unit is worth, such as a price.", "weight")
    if study.reconcile == "mint" and not study.levels:
        raise make_validation_error(
            "`mint` needs `levels` to reconcile, such as [total].", "reconcile"
        )
    if study.sum_over and study.sum_over[-1] > (min_periods := get_min_periods(study.horizon)):
        raise make_validation_error(
            f"a sum over {study.sum_over[-1]} periods needs a `horizon` as long, and that "
            f"{'is' if min_periods == study.horizon else 'may be only'} {min_periods}.",
            "sum_over",
        )


def check_levels(levels: Sequence[Level], series_columns: Sequence[str]) -> None:
    if levels and not series_columns:
        raise make_validation_error(
            "the target is one series, so there is nothing to add up.", "levels"
        )
    for n, level in enumerate(levels):
        if any(set(level) == set(other) for other in levels[:n]) or len(set(level)) < len(level):
            raise make_validation_error(
                f'"{format_level_name(level)}" is listed twice.', "levels", n
            )
        if level == (SERIES,):
            raise make_validation_error(
                "the series are forecast anyway. Name only sums of them.", "levels", n
            )
        if TOTAL in level and len(level) > 1:
            raise make_validation_error(
                f"`{TOTAL}` is a level of its own, and joins no other.", "levels", n
            )
        for name in level:
            if name != TOTAL and name not in series_columns and "." not in name:
                raise make_validation_error(
                    f'there is no level "{name}".{suggest_closest(name, [TOTAL, *series_columns])} '
                    f"Write {TOTAL}, a series column of the target ({', '.join(series_columns)}), "
                    "or an attribute as source.column.",
                    "levels",
                    n,
                )
