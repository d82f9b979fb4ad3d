"""function: "module:function" """

import os
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from backtest_pipeline.config.code.importing import create_resolver
from backtest_pipeline.config.models import CodeSettings
from backtest_pipeline.config.study import Study
from backtest_pipeline.features.user_functions import build_arguments, extract_forecasts
from backtest_pipeline.models.base import Forecaster, Prediction, Upstream
from backtest_pipeline.models.fold import Fold
from backtest_pipeline.models.function.external import ExternalFunction
from backtest_pipeline.models.function.nixtla import predict_with_layout
from backtest_pipeline.runtime.environments import Environment
from backtest_pipeline.runtime.portable.function import LoadedFunction


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class FunctionSettings(CodeSettings):
    kind = "function"
    reads_every_column = True

    function: str
    """Your own forecaster, as module:function."""
    raw: bool = False
    """Hand the function every row, and not only those known at the origin."""
    python: Annotated[str, Field(min_length=1), BeforeValidator(_convert_path)] | None = None
    """The interpreter that runs it, or its environment's directory, relative to the study file."""

    def build_forecaster(self, study: Study, name: str) -> Forecaster:
        return UserFunction(study, name, self)

    def list_references(self, study: Study) -> list[str]:
        return [self.function, *self.iter_imports()]

    def get_environment(self, study: Study) -> Environment | None:
        if self.python is None:
            return None
        name = next((name for name, model in study.models.items() if model is self), "")
        return Environment(
            self.python, study.directory, study.format_config_location("models", name, "python")
        )


class UserFunction(Forecaster):
    settings: FunctionSettings
    is_external = True

    def __init__(self, study: Study, name: str, settings: FunctionSettings) -> None:
        super().__init__(study, name, settings)
        self.raw = settings.raw

    def load_code(self) -> dict[str, Any]:
        settings, identity = self.settings, self.identity
        resolver = create_resolver(self.study, "models", self.name, "function")
        self._function: LoadedFunction | ExternalFunction
        if identity.environment:
            if objects := [
                reference for reference in identity.references if reference in resolver.objects
            ]:
                raise identity.environment.create_error(
                    f'which cannot receive the object "{objects[0].partition(":")[2]}" of this '
                    'process. Put it in a module, and name it as text: "module:function".'
                )
            self._function = ExternalFunction(
                identity.environment, identity.code, resolver, settings.function, settings.params
            )
        else:
            super().load_code()
            self._function = LoadedFunction(resolver, settings.function, settings.params)
        return {}

    def predict(self, fitted: None, fold: Fold, upstream: Upstream) -> Prediction:
        try:
            return self._call_function(fold)
        finally:
            if isinstance(self._function, ExternalFunction):
                self._function.flush_files()

    def _call_function(self, fold: Fold) -> Prediction:
        snapshot, rows = fold.snapshot, fold.rows
        if layout := self._function.get_layout():
            return predict_with_layout(self._function.call_nixtla, layout, fold)
        sources, due = build_arguments(snapshot, rows)
        output = self._function.call(sources, snapshot.origin, due)
        return Prediction(rows, *extract_forecasts(output, snapshot, rows))
