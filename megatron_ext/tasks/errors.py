"""What goes wrong in a task, as an error that names it."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron_ext.common.errors import InputError

_NO_NETWORK = "with no network, first run `megatron-ext check` where there is one, and share its HF_HOME"


@contextmanager
def blaming(name: str, fix: str = "mend the task") -> Iterator[None]:
    """The harness, `datasets` and a task's own code can raise anything."""
    try:
        yield
    except InputError as error:
        if str(error).startswith("--eval-tasks"):
            raise
        raise InputError(f"--eval-tasks {name}: {error}") from None
    except Exception as error:
        cause = error.__cause__ if error.__cause__ and "generating the dataset" in str(error) else error
        fix = _NO_NETWORK if isinstance(error, OSError) and "Hub" in str(error) else fix
        # The harness raises a bare TypeError for a template that is missing.
        words = " ".join(str(cause).split()) or "one of doc_to_text, doc_to_target and doc_to_choice may be missing"
        raise InputError(f"--eval-tasks {name}: {type(cause).__name__}: {words}; {fix}") from None
