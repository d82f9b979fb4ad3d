import pytest

from backtest_pipeline.config.loading import load_study
from backtest_pipeline.errors import InputError

STUDY = """\
name: Zürich
timezone: UTC
frequency: 1 day
target: s.y
sources:
  s: {path: s.csv, time: t, available_after: 1 day}
origins: {every: Monday 06:00, from: 2024-01-01, to: 2024-02-01}
horizon: 7
models:
  naive: {seasonal_naive: 7}
"""
ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)


def write_and_load_study(directory, data):
    (directory / "study.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_study(directory)


@pytest.mark.parametrize(
    "data",
    [
        STUDY.encode("utf-8-sig"),
        STUDY.encode("utf-16"),
        STUDY.replace("\n", "\r\n").encode("cp1252"),
        STUDY.replace("\n", "\t\r"),
        STUDY.replace(" ", "\xa0").replace("ü", "u\u0308"),
        f"```yaml\n{STUDY}```\n",
    ],
)
def test_study_reads_the_same_however_it_was_saved(tmp_path, data):
    study = write_and_load_study(tmp_path, data)
    assert study.name == "Zürich"
    assert study.model_dump() == write_and_load_study(tmp_path, STUDY).model_dump()


def test_codes_stay_as_typed(tmp_path):
    assert write_and_load_study(tmp_path, STUDY + "groups: {a: [01, NO, 7]}").groups == {
        "a": ("01", "NO", "7")
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STUDY.replace("  naive", "\tnaive"), "line 10: YAML does not allow a tab"),
        (STUDY + "horizon: 8", 'line 11: found duplicate key "horizon"'),
        (STUDY.replace("02-01", "02-30"), 'line 7.*"2024-02-30" is not a date'),
        (STUDY.replace("s.csv", r'"C:\data\s.csv"'), "line 6: a backslash"),
        (STUDY + "groups: {a: [", "line 11"),
        (STUDY + "#" * 1_000_000, "limit of 1,000,000 bytes"),
        (STUDY + "a: " + "[" * 5000, "limit of 30 levels"),
        (STUDY + ALIASES, "limit of 100,000 values"),
        (STUDY + "a: &a [*a]", "limit of 100,000 values"),
    ],
    ids=lambda value: value[-20:],
)
def test_faulty_study_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        write_and_load_study(tmp_path, text)


def test_url_written_in_place_of_a_variables_name_is_not_shown(tmp_path):
    text = STUDY.replace("path: s.csv", 'query: select 1, url_env: "sqlite:///secret.db"')
    with pytest.raises(InputError, match="not the URL itself") as error_info:
        write_and_load_study(tmp_path, text)
    assert "secret" not in str(error_info.value)
