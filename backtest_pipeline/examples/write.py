"""Write an example's study and data into a directory."""

import os
from datetime import date
from importlib.resources import files
from pathlib import Path
from string import Template

import pandas as pd

from backtest_pipeline.errors import InputError
from backtest_pipeline.examples import energy, retail, rides
from backtest_pipeline.examples.cities import MAX_CITIES, REGIONS

EXAMPLES = ("rides", "energy", "retail", "live")

_LIMITS = {"cities": (len(REGIONS), MAX_CITIES), "weeks": (12, 520)}

Contents = dict[str, pd.DataFrame | str]


def write_example(
    name: str,
    directory: str | Path,
    *,
    cities: int = 200,
    weeks: int = 104,
    until: date | None = None,
) -> Path:
    """Write the example into `directory`, and return its study file. Nothing is overwritten.

    `cities`, `weeks` and `until` shape the rides example. With `until`, its study is live and its
    data is what had been published by the end of that day. `live` is a small one, up to today.
    """
    if name not in EXAMPLES:
        raise InputError(f'There is no example "{name}". The choices are {", ".join(EXAMPLES)}.')
    if until and name != "rides":
        raise InputError(f"The {name} example has fixed dates. Only rides can be live.")
    builders = {
        "energy": _build_energy_files,
        "retail": _build_retail_files,
        "live": _build_live_files,
    }
    contents = (
        builders[name]() if name in builders else _build_rides_files("rides", cities, weeks, until)
    )
    directory = Path(directory)
    if existing_files := [file for file in contents if os.path.lexists(directory / file)]:
        raise InputError(
            f"{directory} already holds {', '.join(existing_files)}. Choose another folder."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for file, content in contents.items():
            _write_file(directory / file, content)
    except OSError as error:
        raise InputError(f"{directory}: cannot write the example: {error.strerror}.") from None
    return directory / "study.yaml"


def _build_rides_files(name: str, cities: int, weeks: int, until: date | None) -> Contents:
    for parameter, count in {"cities": cities, "weeks": weeks}.items():
        min_count, max_count = _LIMITS[parameter]
        if not min_count <= count <= max_count:
            raise InputError(
                f"The rides example takes {min_count} to {max_count} {parameter}, not {count}."
            )
    tables = rides.generate_tables(cities, weeks, until)
    fields = {"name": name} | rides.build_study_fields(tables["cities.csv"], weeks, until)
    return tables | {
        "study.yaml": Template(_read_example_file("rides", "study.yaml")).substitute(fields)
    }


def _build_live_files() -> Contents:
    return _build_rides_files(
        "live", cities=12, weeks=52, until=pd.Timestamp.now(tz=rides.ZONE).date()
    )


def _build_energy_files() -> Contents:
    return energy.generate_tables() | {
        file: _read_example_file("energy", file) for file in ("pipeline.py", "study.yaml")
    }


def _build_retail_files() -> Contents:
    return retail.generate_tables() | {"study.yaml": _read_example_file("retail", "study.yaml")}


def _read_example_file(example: str, file: str) -> str:
    return (files("backtest_pipeline.examples") / "files" / example / file).read_text("utf-8")


def _write_file(path: Path, content: pd.DataFrame | str) -> None:
    if isinstance(content, str):
        path.write_text(content, "utf-8")
    elif path.suffix == ".csv":
        content.to_csv(path, index=False)
    else:
        content.to_parquet(path, index=False)
