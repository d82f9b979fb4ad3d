"""Static analysis of the audited scripts."""

import ast
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from backtest_pipeline.auditing.targets.script.inside.statements import index_statements
from backtest_pipeline.auditing.targets.script.running.programs import Program

_MAX_RELATED_VARIABLES = 16
_STANDARD_PACKAGES = sys.stdlib_module_names - {"importlib", "pickle", "runpy"}
_DYNAMIC_IMPORT = re.compile(r"\b(__import__|exec)\(")
EVALUATION_PATTERN = re.compile(
    r"(?<!la)test|valid|_val\b|\bval_|hold_?out|actual|y_?true|error|score|resid"
    r"|\b(r?mse|mae|[sw]?mape|abs)\b",
    re.I,
)
_LABEL = re.compile(r"(?i)y|y_?(train|tr|all)|train_?y|(target|label)(_col\w*)?")


class ScriptAnalysis:
    """The syntax trees of the scripts and of the local modules that they import."""

    def __init__(self, programs: Sequence[Program], parse_source: Callable[[str], ast.AST]) -> None:
        sources = [source for program in programs for _, source in program.cells]
        self._main = [parse_source(source) for source in sources]
        self._trees = list(self._main)
        self.libraries: dict[str, None] = {}  # in the order of their import
        directories = {program.file.parent for program in programs}
        seen: set[Path] = set()
        for tree in self._trees:  # which grows by the modules that are found
            for name in _iter_imports(tree):
                local_files = [
                    directory / f"{name.replace('.', '/')}.py" for directory in directories
                ]
                if not any(
                    (directory / f"{name.split('.')[0]}.py").exists() for directory in directories
                ):
                    self.libraries[name] = None
                for file in set(filter(Path.is_file, local_files)) - seen:
                    seen.add(file)
                    sources.append(file.read_text("utf-8-sig", errors="replace"))
                    self._trees.append(parse_source(sources[-1]))
        packages = {name.split(".")[0] for name in self.libraries}
        if packages - _STANDARD_PACKAGES or any(map(_DYNAMIC_IMPORT.search, sources)):
            self.libraries = {"numpy": None} | self.libraries  # to seed it before the script runs
        by_line = [
            index_statements(tree, re.findall(r".*\n|.+", source), "")
            for tree, source in zip(self._trees, sources, strict=True)
        ]
        self._statements = [
            statement for line_index in by_line for statement in dict.fromkeys(line_index.values())
        ]

    def is_global(self, name: str) -> bool:
        queue: list[ast.AST] = list(self._main)
        for node in queue:
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
                return True
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                queue += ast.iter_child_nodes(node)
        return False

    def find_related_variables(self, output: str) -> list[str]:
        """Return variables that `output` derives from, nearest first, then those used with it."""
        statements = self._statements[::-1]
        consumers = [s for s in statements if output in s.inputs or Path(output).name in s.text]
        names = [output]
        if not output.isidentifier():
            names += [name for statement in consumers for name in sorted(statement.inputs)]
        for name in names:
            for statement in statements:
                if name in statement.assigns or (
                    statement.role == "call" and name in statement.receivers
                ):
                    names += sorted(statement.reads - {*names})
        assigned = {name for statement in statements for name in statement.assigns} - {output}
        ancestors = [name for name in names if name in assigned][:_MAX_RELATED_VARIABLES]
        used_with = [name for s in consumers for name in sorted(s.inputs & assigned)]
        return list(dict.fromkeys([*ancestors, *used_with]))

    def find_scoring_variables(self, output: str) -> frozenset[str]:
        """Return the variables that are used with the final `output`, such as its actuals."""
        using = (s for s in self._statements if output in s.inputs - s.assigns)
        return frozenset(
            name
            for s in using
            if s.role != "call" or output not in s.receivers
            for name in s.inputs
        )

    def is_tested(self, output: str) -> bool:
        """Return whether `output`, or a statement that uses it, matches `EVALUATION_PATTERN`."""
        derived_names = {name for s in self._statements if output in s.inputs for name in s.assigns}
        using = [s.text for s in self._statements if s.inputs & {output, *derived_names}]
        return any(map(EVALUATION_PATTERN.search, [output, *using]))

    def find_shifted_label(self) -> str | None:
        """Return the code that shifts the label to a later period, as `shift(-1)` does, or None."""
        nodes = [node for tree in self._trees for node in ast.walk(tree)]
        assignments = [node for node in nodes if isinstance(node, ast.Assign)]
        labels = [
            node.args[0 if node.func.attr == "OLS" else 1]
            for node in nodes
            if isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in ("fit", "OLS")
            and len(node.args) > 1
        ]
        for node in assignments:
            for target, value in _split_assignment(node):
                if isinstance(target, ast.Name) and _LABEL.fullmatch(target.id):
                    labels.append(value)
        column_names = {word for label in labels for word in _extract_column_names(label)}
        assigned = [
            (_extract_column_names(node.targets[0]), node)
            for node in assignments
            if len(node.targets) == 1
        ]
        named: list[tuple[set[str], ast.AST]] = [
            *((names or {format_node(node.targets[0])}, node) for names, node in assigned),
            *(({node.arg}, node) for node in nodes if isinstance(node, ast.keyword) and node.arg),
        ]
        candidates = [*labels, *(node for names, node in named if names & column_names)]
        return next((text for text in map(format_node, candidates) if ".shift(-" in text), None)


def format_node(node: ast.AST) -> str:
    with suppress(AttributeError, TypeError, ValueError):  # syntax that this Python lacks
        return ast.unparse(node)
    return ""


def _iter_imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _split_assignment(node: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    target, value = node.targets[0], node.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        return list(zip(target.elts, value.elts, strict=False))
    return [(target, value)]


def _extract_column_names(node: ast.AST) -> set[str]:
    """Return the string constants in `node`, or else its attribute names."""
    parts = list(ast.walk(node))
    strings = {p.value for p in parts if isinstance(p, ast.Constant) and isinstance(p.value, str)}
    return strings or {part.attr for part in parts if isinstance(part, ast.Attribute)}
