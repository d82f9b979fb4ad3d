"""Column names for pipelines whose ColumnTransformer selects columns by name or by type."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd


def list_column_selectors(estimators: Iterable[Any]) -> list[Any]:
    """Return the column names and callables of all ColumnTransformers, without integer indices."""
    from sklearn.compose import ColumnTransformer

    selector_lists = (
        columns if pd.api.types.is_list_like(columns) else [columns]
        for part in _iter_nested_estimators(estimators)
        if isinstance(part, ColumnTransformer)
        for *_, columns in part.transformers
    )
    return [
        selector
        for columns in selector_lists
        for selector in columns
        if isinstance(selector, str) or callable(selector)
    ]


def build_naming_step(names: Sequence[str], selectors: list[Any]) -> Any:
    """Return a transformer from matrix to DataFrame. `selectors` may omit the "source." prefix."""
    from sklearn.preprocessing import FunctionTransformer

    short_names = [name.partition(".")[2] for name in names]
    columns = [
        short_name
        if short_name in selectors
        and short_name not in names
        and short_names.count(short_name) == 1
        else name
        for name, short_name in zip(names, short_names, strict=True)
    ]
    return FunctionTransformer(partial(pd.DataFrame, columns=columns or None))


def reject_missing_columns(names: Sequence[str], selectors: list[Any]) -> None:
    available = {*names, *(name.partition(".")[2] for name in names)}
    if missing := [
        selector
        for selector in selectors
        if isinstance(selector, str) and selector not in available
    ]:
        raise ValueError(
            f'its ColumnTransformer asks for "{missing[0]}". An estimator gets features, which are '
            f"numbers already, and not the data's own rows. They are {', '.join(names)}. "
            "Leave that step out, or add the column under `features`."
        ) from None


def _iter_nested_estimators(estimators: Iterable[Any]) -> Iterator[Any]:
    for estimator in estimators:
        yield estimator
        yield from estimator.get_params().values() if hasattr(estimator, "get_params") else ()
