"""Importing and calling the function of a `function` model."""

import sys
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from backtest_pipeline.runtime.portable.imports import ReferenceResolver
from backtest_pipeline.runtime.portable.nixtla import (
    NixtlaArguments,
    NixtlaLayout,
    get_layout,
    infer_frequency,
)
from backtest_pipeline.runtime.portable.signatures import get_parameters


class LoadedFunction:
    """Each call returns a pandas frame, or None if the function returned anything else."""

    def __init__(self, resolver: ReferenceResolver, reference: str, params: dict[str, Any]) -> None:
        self._function = resolver.resolve_function(reference)
        self._params = resolver.resolve_params(params)
        # In this form the audit takes the parameters for the user's, and looks for tables in them.
        self._bound = partial(self._function, **self._params)

    def get_layout(self) -> NixtlaLayout | None:
        layout = get_layout(self._function)
        if layout and layout.covariates is None:
            takes_covariates = "X_df" in get_parameters(self._function)
            return replace(layout, covariates=takes_covariates and "X_df" not in self._params)
        return layout

    def call(
        self, sources: dict[str, pd.DataFrame], origin: pd.Timestamp, rows: pd.DataFrame
    ) -> pd.DataFrame | None:
        arguments = (sources, origin, rows) if self._takes_rows() else (sources, origin)
        return convert_to_pandas(self._bound(*arguments))

    def call_nixtla(
        self, arguments: NixtlaArguments, dates: pd.DataFrame, business_days: bool, seed: int
    ) -> pd.DataFrame | None:
        """`dates` has a column `ds` of consecutive periods, which sets `freq`."""
        frequency = infer_frequency(pd.DatetimeIndex(dates["ds"]), business_days)
        available = {"h": arguments.h, "freq": frequency, "future": arguments.future}
        if "X_df" not in self._params:
            available["X_df"] = arguments.X_df
        parameters = get_parameters(self._bound)
        requested = {name: value for name, value in available.items() if name in parameters}
        np.random.seed(seed)  # Prophet draws its intervals from NumPy's global generator.
        return convert_to_pandas(self._bound(arguments.df, **requested))

    def _takes_rows(self) -> bool:
        return any(
            p.name == "rows" or (p.default is p.empty and p.name not in self._params)
            for p in list(get_parameters(self._function).values())[2:3]
            if p.kind is not p.VAR_KEYWORD
        )


def convert_to_pandas(output: Any) -> pd.DataFrame | None:
    """Return a pandas or Polars frame as a pandas frame, and None for any other value."""
    polars = sys.modules.get("polars")
    if polars and isinstance(output, polars.DataFrame | polars.LazyFrame):
        return output.lazy().collect().to_pandas()
    return output if isinstance(output, pd.DataFrame) else None
