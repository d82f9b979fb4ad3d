import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from click.testing import CliRunner

from backtest_pipeline.auditing.targets.script.audit import audit_script
from backtest_pipeline.cli import main
from backtest_pipeline.errors import InputError
from backtest_pipeline_tests.auditing.script.bakery import (
    READ_CODE,
    get_reported_line,
    run_audit,
    write_sales,
)

pytestmark = pytest.mark.usefixtures("warm_python")
YESTERDAY = "pred = {days[t]: sold[t - 1] for t in range(50, 60)}"
HISTORY = "pred = [sum(sold[:50]) / 50] * 10"
SCORE = "\nprint(abs(sum(pred) - sum(sold[50:])))"


def invoke_audit(*arguments):
    return CliRunner().invoke(main, ["audit", "plan.py", "--data=sales.csv:day", *arguments])


def test_leak_is_printed_as_json_with_its_line_and_exits_with_1():
    Path("plan.py").write_text(f"{READ_CODE}level = sum(sold) / 60\npred = [level + 1] * 10\n")
    done = invoke_audit("--output=pred", "--origin=2024-02-20", "--format=json")
    printed = json.loads(done.stdout)
    first = printed["findings"][0]
    assert (done.exit_code, printed["verdict"]) == (1, "leak")
    assert (first["file"], first["cell"], first["line"]) == ("plan.py", None, 4)
    assert first["statement"] == "level = sum(sold) / 60"
    assert "Changing sold in sales.csv from Tue 2024-02-20 on moved 10 of 10" in first["message"]
    assert "largest" not in first["message"]


def test_clean_says_what_it_assumed_and_did_not_try():
    Path("plan.py").write_text(READ_CODE + HISTORY)
    done = invoke_audit("--output=pred")
    assert done.exit_code == 0
    assert "the last rows of sales.csv, from Tue 2024-02-20" in done.stdout
    assert "a leak through text, a count of rows" in done.stdout


def test_script_that_fails_is_bad_input_and_its_line_is_named():
    Path("plan.py").write_text(f"{READ_CODE}pred = sold[99]")
    done = invoke_audit("--output=pred")
    assert done.exit_code == 2
    assert "plan.py, line 4 failed: IndexError" in done.stderr


def test_lag_of_one_is_valid_one_step_ahead_only():
    assert "valid one step ahead only" in (finding := run_audit(YESTERDAY).findings[0]).advice
    assert "--rolling" in finding.advice
    rolling = run_audit(YESTERDAY, rolling=1)
    assert (rolling.verdict, rolling.runs) == ("clean", 8)


def test_script_that_reads_another_copy_is_never_clean():
    write_sales("cache.csv")
    result = run_audit(HISTORY, read=READ_CODE.replace("sales.csv", "cache.csv"))
    assert result.verdict == "inconclusive"
    assert "It read cache.csv" in result.findings[0].advice


def test_crash_on_every_changed_copy_is_no_pass():
    expected = [float(line.split(",")[1]) for line in Path("sales.csv").read_text().split()[51:]]
    result = run_audit(f"assert sold[50:] == {expected}\n{HISTORY}")
    assert result.verdict == "inconclusive"
    assert "line 4 failed: AssertionError" in result.findings[0].evidence


def test_hanging_script_is_stopped():
    with pytest.raises(InputError, match="had not ended after 1 seconds"):
        run_audit("import time; time.sleep(60)", timeout=1)


@pytest.mark.slow
def test_leak_is_found_within_the_range_that_the_script_accepts():
    checked = "assert 80 <= min(sold) and max(sold) <= 140\n"
    assert (
        get_reported_line(run_audit(f"{checked}level = sum(sold)\npred = [level / 60] * 10{SCORE}"))
        == 2
    )
    sound = run_audit(checked + YESTERDAY, rolling=1)
    assert (sound.verdict, sound.runs <= 8) == ("clean", True)


@pytest.mark.slow
def test_noise_is_not_called_a_leak_and_global_generators_are_seeded():
    noisy = "import random\npred = [sold[49] + random.{}random() for _ in range(10)]"
    assert run_audit(noisy.format("SystemRandom().")).verdict == "nondeterministic"
    assert run_audit(noisy.format("")).verdict == "clean"


@pytest.mark.slow
def test_backward_fill_is_found_just_after_its_gap():
    write_sales(feb22="")
    code = """
        filled = [sold[t + 1] if x != x else x for t, x in enumerate(sold)]
        pred = {days[t]: filled[t - 1] * 1.1 for t in range(50, 60)}
    """
    result = run_audit(code, rolling=1)
    assert (get_reported_line(result), result.findings[0].origin) == (1, "Fri 2024-02-23")


@pytest.mark.slow
def test_filter_on_zeros_that_moves_a_split_by_position_is_no_leak():
    write_sales(feb25=0)
    code = "kept = [x for x in sold if x > 0]\npred = [kept[-10]] * 9"
    assert run_audit(code, origin="2024-02-20").verdict == "clean"


@pytest.mark.slow
def test_limit_for_outliers_is_a_leak_unless_it_comes_from_the_history():
    code = """
        limit = sorted(sold[:{0}])[-8] + 0.5
        kept = [x for x in sold[:{0}] if x < limit]
        pred = [sum(kept[:30]) / 30] * 10
    """
    assert get_reported_line(run_audit(code.format(60), origin="2024-02-20")) == 1
    assert run_audit(code.format(50)).verdict == "clean"


@pytest.mark.slow
def test_column_is_a_leak_until_it_is_declared_known():
    code = 'pred = {days[t]: sold[49] / float(rows[t]["price"]) for t in range(50, 60)}'
    assert run_audit(code).findings[0].columns == ("price",)
    assert run_audit(code, known=["price"]).verdict == "clean"


@pytest.mark.slow
def test_rolling_n_allows_each_block_only_the_rows_before_it():
    blocks = "pred = {days[t]: sold[t - t % 5 - 1] for t in range(50, 60)}"
    assert run_audit(blocks, rolling=5).verdict == "clean"
    assert run_audit(blocks, rolling=10).verdict == "leak"


@pytest.mark.slow
def test_origin_leaves_out_the_fitted_values_before_it():
    code = "pred = dict.fromkeys(days, sum(sold[:50]) / 50)"
    assert "--origin" in run_audit(code).findings[0].advice
    assert run_audit(code, origin="2024-02-20").verdict == "clean"


@pytest.mark.slow
def test_forecasts_beyond_the_data_prove_nothing():
    assert run_audit('pred = {"2024-03-01": sold[-1]}').verdict == "inconclusive"


@pytest.mark.slow
def test_undated_forecast_from_all_rows_is_a_leak_only_if_rows_were_held_back():
    beyond = run_audit("""
        train, test = sold[:40], sold[40:]
        growth, values = train[-1] / train[0], test[-7:]
        pred = [growth * x for x in values]
    """)
    assert beyond.verdict == "inconclusive"
    assert "--origin" in beyond.findings[0].advice
    split = "train = sold[:50]\ntop = max(sold) + 1\npred = [top * train[-1] / 140] * 10"
    assert get_reported_line(run_audit(split)) == 2


@pytest.mark.slow
def test_actuals_and_errors_in_the_output_are_ignored_whatever_their_names():
    code = """
        guess = {{t: (sold[t - 2] + sold[t - {}]) / 2 for t in range(50, 60)}}
        pred = [dict(day=days[t], a=sold[t], b=f, c=sold[t] - f) for t, f in guess.items()]
    """
    assert run_audit(code.format(1), rolling=1).verdict == "clean"
    assert run_audit(code.format(0), rolling=1).verdict == "leak"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("season = dict(zip(days[40:50], sold[40:]))\npred = [*season.values()]", "Tue 2024-02-20"),
        (
            "test_x, y = sold[29:39], sold[30:40]\npred = test_x[:]\nprint(pred, y)",
            "Wed 2024-01-31",
        ),
    ],
)
def test_output_without_dates_gets_those_of_its_actuals_and_not_of_its_inputs(code, start):
    result = run_audit(code, rolling=1)
    assert result.verdict == "clean"
    assert f"From {start} on" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "features",
    [
        'df["x"] = df["log"].diff().shift(-1).shift(1)  # here',
        'for k in (0, 1):\n    df["xz"[k]] = df["log"].shift(k)  # here',
        'df["ret"] = df["log"].diff()\ndf["x"] = df["ret"].rolling(3).mean()  # here',
        'df["m"] = df["log"].rolling(5).mean()  # here\ndf["x"] = df["m"] / df["log"].shift(1)',
        'df["word"] = np.where(df["price"] > 2.5, "a", "b")  # here\ndf["x"] = df["word"] == "a"',
        'df = df.assign(\n    z=df["log"].shift(1),\n    x=df["log"].cumsum(),  # here\n)',
    ],
)
def test_line_that_leaks_is_blamed_and_not_one_that_passes_the_data_on(features):
    code = [
        "import numpy as np, pandas as pd",
        'df = pd.read_csv("sales.csv", index_col="day", parse_dates=True)',
        'df["log"] = np.log(df["sold"])',
        'df["unused"] = df["sold"] / df["sold"].mean()',
        *features.split("\n"),
        'pred = (df["x"] * 2 + df["log"].shift(7))[-10:]',
    ]
    here = next(number for number, line in enumerate(code, 1) if line.endswith("# here"))
    assert get_reported_line(run_audit("\n".join(code), rolling=1)) == here


@pytest.mark.slow
def test_second_faulty_line_is_named_without_repeating_what_moved():
    code = """
        import pandas as pd
        df = pd.read_csv("sales.csv", index_col="day", parse_dates=True)
        df["a"] = df["sold"].rolling(3).mean()
        df["b"] = df["sold"].rolling(9).mean()
        pred = (df["a"] + df["b"])[-10:] / 2
    """
    result = run_audit(code, rolling=1)
    assert [finding.place.line for finding in result.findings] == [6, 7]
    assert str(result).count("Changing sold") == 1


@pytest.mark.slow
def test_series_that_pandas_saved_keeps_its_first_row():
    code = """
        import pandas as pd
        pd.Series(sold[50:], days[50:]).cummin().head(2).add(sold[49]).to_csv("plan.csv")
    """
    assert run_audit(code, "plan.csv").findings[0].origin == "Tue 2024-02-20"


@pytest.mark.slow
def test_row_dated_by_its_last_known_day_is_no_leak():
    code = """
        import pandas as pd
        df = pd.read_csv("sales.csv", index_col="day", parse_dates=True)
        df["tomorrow"] = df["sold"].shift(-1)
        df = df.dropna()
        y = df["tomorrow"]
        pred = df["sold"][-10:] * (y[:-10] / df["sold"][:-10]).mean()
    """
    assert run_audit(code, rolling=1).verdict == "clean"


@pytest.mark.slow
def test_variable_local_to_main_in_a_python_without_any_library(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    code = """
        import importlib.util
        assert importlib.util.find_spec("numpy") is None
        def main():
            top = max(sold) + 1
            pred = [top * 0.8] * 10
        if __name__ == "__main__":
            raise SystemExit(main())
    """
    assert (
        get_reported_line(
            run_audit(code, origin="2024-02-20", python=str(tmp_path / "bare/bin/python"))
        )
        == 4
    )


@pytest.mark.slow
def test_leak_in_the_first_of_two_scripts_is_followed_through_a_file():
    Path("prepare.py").write_text(
        f"{READ_CODE}level = sum(sold) / 60\n"
        "with open('level.txt', 'w') as f:\n    f.write(str(level))"
    )
    Path("plan.py").write_text(
        "level = float(open('level.txt').read())\n"
        "open('plan.csv', 'w').write(f'day,loaves\\n2024-02-20,{level * 2}\\n')"
    )
    result = audit_script(["prepare.py", "plan.py"], ["sales.csv:day"], "plan.csv")
    assert str(result.findings[0].place) == "prepare.py, line 4"


@pytest.mark.slow
def test_notebook_runs_in_its_folder_without_its_shell_lines():
    cells = [
        nbformat.v4.new_markdown_cell("# Plan"),
        nbformat.v4.new_code_cell("%matplotlib inline\n!touch ran\nfiles = !ls\nlen?"),
        nbformat.v4.new_code_cell(READ_CODE.replace("sales", "../sales") + "rest = (7\n% 2)"),
        nbformat.v4.new_code_cell("%%bash\ntouch ran"),
        nbformat.v4.new_code_cell("%%time\ndisplay(rest)\n%time level = sum(sold) / 60"),
        nbformat.v4.new_code_cell(f"pred = [level + rest] * 10{SCORE}"),
    ]
    Path("notebooks").mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "notebooks/plan.ipynb")
    result = audit_script(["notebooks/plan.ipynb"], ["sales.csv:day"], "pred")
    assert str(result.findings[0].place) == "notebooks/plan.ipynb, cell 5, line 3"
    assert not Path("notebooks/ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "sales.csv"}, "add the column of dates, as in sales.csv:date"),
        ({"data": "sale.csv:day"}, "there is no file sale.csv"),
        ({"data": "sales.csv:days"}, 'no column "days".* Did you mean "day"'),
        ({"known": ["prices"]}, 'Did you mean "price"'),
        ({"output": "preds"}, 'made no variable or file "preds".* Did you mean "pred"'),
        ({"python": "nowhere/python"}, "is no program"),
    ],
)
def test_wrong_argument_is_named(options, message):
    with pytest.raises(InputError, match=message):
        run_audit(HISTORY, **options)
