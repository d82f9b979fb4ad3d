"""Where an exception was raised in user code."""

import traceback
from itertools import dropwhile

from backtest_pipeline.errors import describe_error
from backtest_pipeline.runtime.installation import is_package_file, is_user_file


class ExternalError(Exception):
    """A failure in a model's own interpreter. Its message is complete."""

    user_traceback = ""


def convert_exception(error: BaseException) -> ExternalError:
    """Return `error` in a form that another interpreter can unpickle."""
    converted = ExternalError(describe_with_line(error))
    converted.user_traceback = format_user_traceback(error)
    return converted


def describe_with_line(error: BaseException) -> str:
    """Return `error` in one line, with the innermost line of the user's own code."""
    if isinstance(error, ExternalError):
        return str(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_user_file(frame.filename):
            return f"{describe_error(error)} ({frame.filename}, line {frame.lineno})"
    return describe_error(error)


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback from where this package called other code, or "" if it called none."""
    if isinstance(error, ExternalError):
        return error.user_traceback
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = list(dropwhile(lambda frame: is_package_file(frame.filename), frames))
    lines = [*traceback.format_list(user_frames), *traceback.format_exception_only(error)]
    return "".join(["Traceback (most recent call last):\n", *lines]).rstrip() if user_frames else ""
