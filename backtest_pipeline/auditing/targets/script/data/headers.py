"""The names of a data file's columns, as the script's author sees them in pandas."""

from collections import Counter
from collections.abc import Sequence


def normalize_column_names(header: Sequence[str]) -> list[str]:
    """An empty heading becomes `Unnamed: 0`, and a second `sales` becomes `sales.1`."""
    names, seen = [], Counter[str]()
    for position, cell in enumerate(header):
        name = " ".join(cell.split()) or f"Unnamed: {position}"
        names.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return names
