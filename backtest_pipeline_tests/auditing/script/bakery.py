"""Sixty days of sales, and short scripts that need no library, so that an audit is quick."""

import random
from datetime import date, timedelta
from pathlib import Path
from textwrap import dedent

from backtest_pipeline.auditing.targets.script.audit import audit_script

DAYS = [date(2024, 1, 1) + timedelta(days) for days in range(60)]  # the last ten: 20 February on
READ_CODE = """\
import csv
rows = list(csv.DictReader(open("sales.csv")))
days, sold = [r["day"] for r in rows], [float(r["sold"] or "nan") for r in rows]
"""
FIRST_LINE = 4  # after READ


def write_sales(file="sales.csv", **cells):
    """`cells` replaces what was sold on a day of February, as in `feb21=""`."""
    rng = random.Random(1)
    lines = ["day,sold,price"]
    for day in DAYS:
        sold = cells.get(f"{day:%b}{day.day}".lower(), rng.randint(80, 140))
        lines.append(f"{day},{sold},{rng.uniform(2, 3):.2f}")
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("\n".join([*lines, ""]))


def run_audit(code, output="pred", data="sales.csv:day", read=READ_CODE, **options):
    Path("plan.py").write_text(read + dedent(code).lstrip("\n"))
    return audit_script(["plan.py"], [data], output, **options)


def get_reported_line(result):
    """Return the line of the first finding, counted from the end of `READ_CODE`."""
    assert result.verdict == "leak"
    return result.findings[0].place.line - FIRST_LINE + 1
