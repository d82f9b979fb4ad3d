"""The verdicts of an audit, and their severity."""

from collections.abc import Iterable

VERDICTS_BY_SEVERITY = ("leak", "bypass", "nondeterministic", "inconclusive", "unaudited", "clean")
PASSING = ("clean", "unaudited")
DISQUALIFYING = ("leak", "bypass")  # such a model gets no scores
FAULTS = (*DISQUALIFYING, "nondeterministic")


def get_worst_verdict(verdicts: Iterable[str], default: str = "clean") -> str:
    return min(verdicts, key=VERDICTS_BY_SEVERITY.index, default=default)
