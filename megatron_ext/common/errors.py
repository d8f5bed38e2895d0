"""Errors that are shown as a message, without a traceback."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from megatron_ext.common.text import printable, without_secrets


class RunError(Exception):
    """A failure whose message says all there is to say."""

    status = 1

    def render(self) -> str:
        return f"error: {printable(without_secrets(str(self)))}"


class InputError(RunError):
    """Wrong flags or inputs. Each problem names its flag or file, and the fix."""

    status = 2

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return f"{len(self.problems)} problems\n" + "\n".join(f"  - {problem}" for problem in self.problems)


@contextmanager
def collect(problems: list[str]) -> Iterator[None]:
    """Add the block's input errors to `problems` and go on, so that all are reported together."""
    try:
        yield
    except InputError as error:
        problems.extend(error.problems)
    except OSError as error:
        # What is wrong with a store is wrong for each of its objects.
        is_of_a_store = "://" in str(error.filename) and not isinstance(error, FileNotFoundError)
        if not (is_of_a_store and any(problem.endswith(f": {error.strerror}") for problem in problems)):
            problems.append(describe_os_error(error))


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


def failure_of(action: Callable[[], object]) -> str | None:
    """For an error that other ranks must hear of, or that the run survives."""
    try:
        action()
    except OSError as error:
        return describe_os_error(error)
    return None


def complain(message: str) -> None:
    """To standard error, after what is on its way to standard output, whatever has become of either."""
    with suppress(OSError):
        print(end="", flush=True)
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


def flush_or_drop_output() -> None:
    """Python would try once more as it exits, and on failing replace the exit status with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command, and turn the errors that a user can mend into a message and a status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, for a locale without ×
    try:
        status = command() or 0
        print(end="", flush=True)
        return status
    except RunError as error:
        complain(error.render())
        return error.status
    except BrokenPipeError:
        return 141
    except OSError as error:
        complain(RunError(describe_os_error(error)).render())
        wrong_path = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
        return InputError.status if isinstance(error, wrong_path) else RunError.status
    except KeyboardInterrupt:
        complain("interrupted")
        return 130
    finally:
        flush_or_drop_output()
