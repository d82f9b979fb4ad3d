"""User-facing exceptions, and the fragments that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """Invalid input or a rejected operation. The message names the location, cause and fix."""


class TimedOut(InputError):
    """An operation exceeded its timeout, so an immediate retry would not help."""


class WorkerDied(Exception):
    """A worker process exited without a result: it crashed, or ran out of memory."""

    def __init__(self, task_name: str) -> None:
        super().__init__(
            f"A worker died at {task_name}. Memory may have run out: try fewer --workers."
        )


def suggest_closest(word: object, choices: Iterable[object]) -> str:
    """Return a sentence, with a leading space, that suggests the closest of `choices`, or ""."""
    by_lower_case = {str(choice).lower(): choice for choice in choices}
    nearest = get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[nearest[0]]}"?' if nearest else ""


def format_cause(error: BaseException) -> str:
    """Return the message of an `InputError`, or `describe_error(error)` for any other exception."""
    return str(error) if isinstance(error, InputError) else describe_error(error)


def describe_error(error: BaseException) -> str:
    """Return the exception's type and message on one line, truncated to 500 characters."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def escape_control_characters(message: str) -> str:
    """Escape terminal control characters, since `message` may quote user data."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
