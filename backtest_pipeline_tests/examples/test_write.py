from datetime import date

import numpy as np
import pytest

from backtest_pipeline.errors import InputError
from backtest_pipeline.examples.cities import MAX_CITIES, generate_cities
from backtest_pipeline.examples.write import EXAMPLES, write_example


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_the_same_every_time(name, tmp_path):
    one, two = (write_example(name, tmp_path / n, cities=5, weeks=12).parent for n in "ab")
    assert read_files(one) == read_files(two)


def test_nothing_is_written_when_one_file_already_exists(tmp_path):
    (tmp_path / "pipeline.py").write_text("mine")
    with pytest.raises(InputError, match=r"already holds pipeline\.py"):
        write_example("energy", tmp_path)
    assert read_files(tmp_path) == {"pipeline.py": b"mine"}


def test_a_file_is_rejected_as_the_output_directory(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="cannot write the example"):
        write_example("energy", tmp_path / "notes")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("taxis", {}, "The choices are rides, energy, retail"),
        ("rides", {"cities": 0}, "cities, not 0"),
        ("rides", {"weeks": 3}, "weeks, not 3"),
        ("energy", {"until": date(2026, 6, 1)}, "Only rides can be live"),
    ],
)
def test_an_example_that_cannot_be_made_is_refused(name, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_example(name, tmp_path, **options)
    assert read_files(tmp_path) == {}


def test_every_city_has_a_name_of_its_own():
    assert generate_cities(MAX_CITIES, np.random.default_rng(0))["city"].is_unique
