"""Map the first statement with leaked values to the source line that needs the fix."""

import ast
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from backtest_pipeline.auditing.targets.script.blame.leak_kinds import LeakKind
from backtest_pipeline.auditing.targets.script.blame.suspects import Suspect, find_dependencies
from backtest_pipeline.auditing.targets.script.blame.trials import FaultLocator
from backtest_pipeline.auditing.targets.script.blame.value_changes import ExecutedStatement
from backtest_pipeline.auditing.targets.script.locations import SourceLocation
from backtest_pipeline.auditing.targets.script.running.script_text import format_node

_SHUFFLES_ROWS = re.compile(
    r"train_test_split\((?!.*shuffle\s*=\s*False)|\.sample\(|\bshuffle\(", re.S
)
_SHUFFLES_POSITIONS = re.compile(
    r"KFold\(|ShuffleSplit\(|permutation\(|\.shuffle\(|\.(rand|random|choice)\(len\("
)
_NOT_INPUTS = re.compile("drop|read_|groupby|transform|fillna|astype|merge|DataFrame")
_MAX_LINES = 6  # shown of a statement


@dataclass(frozen=True)
class FaultyLine:
    location: SourceLocation
    text: str
    leak_kind: LeakKind
    cause: str


def find_faulty_line(fault: Suspect, locator: FaultLocator, time_columns: set[str]) -> FaultyLine:
    statement, leak_kind, statements = fault.statement, fault.leak_kind, locator.statements
    dependencies = _list_dependencies(fault, statements)
    names = [name for name in fault.columns if name and not name.startswith("index ")]
    is_fitted = (
        leak_kind != LeakKind.STATISTIC or statement.variables[fault.variable].kind == "object"
    )
    if leak_kind == LeakKind.EARLIER and any(column.reshaped for column in fault.columns.values()):
        leak_kind = LeakKind.FILTERED
    if leak_kind in (LeakKind.FILTERED, LeakKind.OVERLAP):  # of whole rows
        names = []
    match: tuple[ExecutedStatement, int | None] | None = None
    if leak_kind in (LeakKind.STATISTIC, LeakKind.OVERLAP, LeakKind.PREDICTED):
        shuffling = (
            candidate
            for candidate in [*dependencies, statement]
            if _is_leaky_shuffle(candidate, is_fitted)
        )
        if split := next(shuffling, None):
            match, leak_kind, names = (split, None), LeakKind.SHUFFLED, []
    if not match and leak_kind in (LeakKind.PICKED, LeakKind.PREDICTED):
        last = locator.prediction or fault
        candidates = [*_list_dependencies(last, statements), last.statement]
        if listed := _find_input_list(candidates, time_columns, locator):
            match, leak_kind, names = listed[:2], LeakKind.PICKED, [listed[2]]
    match = match or _find_return_statement(fault, statements) or (statement, None)
    if match[1] is None and leak_kind not in (LeakKind.SHUFFLED, LeakKind.PICKED):
        match = _find_column_definition(names, match[0], dependencies) or match
    source, offset = match
    lines = textwrap.dedent(source.text).split("\n")
    displayed_lines = lines[:_MAX_LINES] if offset is None else [lines[offset].strip()]
    location = SourceLocation.from_site((source.site[0], source.site[1] + (offset or 0)))
    if statement.variables[fault.variable].width <= 2 and leak_kind != LeakKind.PICKED:
        names = [name for name in names if name in source.text]  # a series keeps an old name
    subject = ", ".join(f'"{name}"' for name in names[:4])
    if len(names) > 1:
        subject = f"each of {subject}"
    cause = leak_kind.cause.format(what=subject or fault.variable)
    if source.site != statement.site:
        cause += f" It takes effect at {SourceLocation.from_site(statement.site)}."
    return FaultyLine(location, "\n".join(displayed_lines), leak_kind, cause)


def _is_leaky_shuffle(statement: ExecutedStatement, is_fitted: bool) -> bool:
    """Return whether `statement` shuffles future rows. Shuffling only training rows is valid."""
    if _SHUFFLES_ROWS.search(statement.text) and any(
        v.columns for v in statement.variables.values()
    ):
        return True
    return is_fitted and bool(_SHUFFLES_POSITIONS.search(statement.text))


def _list_dependencies(
    suspect: Suspect, statements: Sequence[ExecutedStatement]
) -> list[ExecutedStatement]:
    indexes = find_dependencies(statements, set(suspect.statement.reads), suspect.statement_index)
    return [statements[index] for index in indexes]


def _find_return_statement(
    fault: Suspect, statements: Sequence[ExecutedStatement]
) -> tuple[ExecutedStatement, None] | None:
    """Return the `return` statement of a user function that computed the values, or None."""
    pairs = {pair for column in fault.columns.values() for pair in column.pairs.tolist()}
    for inner in statements[fault.statement.began : fault.statement_index]:
        returned = inner.variables.get("return")
        is_bare = re.fullmatch(r"\s*return [\w, ]+", inner.text)
        columns = returned.columns.values() if returned and not is_bare else ()
        if pairs and pairs <= {pair for column in columns for pair in column.pairs.tolist()}:
            return inner, None
    return None


def _find_column_definition(
    names: list[str], statement: ExecutedStatement, dependencies: list[ExecutedStatement]
) -> tuple[ExecutedStatement, int] | None:
    """Return the statement and line offset that define a column in a chain, query or lazy plan."""
    for name in map(re.escape, names):
        definition_pattern = re.compile(
            rf"""alias\(\s*["']{name}["']|(?i:\bas)\s+"?{name}\b|["']{name}["']\s*:"""
            rf"|[(,\s]{name}\s*=(?!=)"
        )
        is_here = re.search(rf"\b{name}\b", statement.text)
        # A lazy query or a string holds no numbers of its own.
        plans = [dependency for dependency in reversed(dependencies) if not _has_table(dependency)]
        for source in [statement] if is_here else plans:
            first, *rest = source.text.split("\n")
            lines = [first.partition("=")[2] if source is statement else first, *rest]
            for offset, line in enumerate(lines):
                if definition_pattern.search(line):
                    return source, _find_chain_start(source.text, offset)
    return None


def _has_table(statement: ExecutedStatement) -> bool:
    return any(variable.kind == "table" for variable in statement.variables.values())


def _find_chain_start(text: str, offset: int) -> int:
    """Return the offset of the first line of the method chain that includes line `offset`."""
    lines = text.split("\n")
    while offset and lines[offset].lstrip().startswith((".", ")")):
        offset -= 1
    return offset


def _find_input_list(
    candidates: list[ExecutedStatement], time_columns: set[str], locator: FaultLocator
) -> tuple[ExecutedStatement, int | None, str] | None:
    """Return the last statement that lists a changed column as model input, its offset and name."""
    moved = {
        name
        for statement in candidates
        for variable in statement.variables.values()
        for name, column in variable.columns.items()
        if column.times is None or (column.times[column.rows] <= locator.last_checked_date).any()
    }
    for statement in reversed(candidates):
        for names in _extract_name_lists(locator.parse_source(textwrap.dedent(statement.text))):
            listed = [name for name in names if name in moved]
            is_choice = len(names) > 1 or "[[" not in statement.text
            if listed and is_choice and not time_columns.intersection(names):
                offset = names[listed[0]] - 1 if "\n" in statement.text else None
                return statement, offset, listed[0]
    return None


def _extract_name_lists(node: ast.AST) -> list[dict[str, int]]:
    """Return the line of each name, for each list literal and formula right-hand side in `node`."""
    if isinstance(node, ast.Call) and _NOT_INPUTS.search(format_node(node.func)[-20:]):
        return _extract_name_lists(node.func)
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and "~" in node.value:
        return [dict.fromkeys(re.findall(r"\w+", node.value.partition("~")[2]), node.lineno)]
    name_lists = [
        names for child in ast.iter_child_nodes(node) for names in _extract_name_lists(child)
    ]
    if isinstance(node, ast.List | ast.Tuple):
        items = [item for item in node.elts if isinstance(item, ast.Constant)]
        name_lists.append({str(item.value): item.lineno for item in items})
    return name_lists
