"""A URL with as much of `pathlib.Path` as code needs that takes either."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar

from megatron_ext.common.objects import operations
from megatron_ext.common.objects.operations import Listing, Stored
from megatron_ext.common.objects.streams import Writer
from megatron_ext.common.objects.urls import split

T = TypeVar("T")
_answers: ContextVar[dict[tuple[Any, ...], Any] | None] = ContextVar("answers", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """In this block, which must write nothing, no `ObjectPath` asks the store the same thing twice."""
    token = _answers.set({} if _answers.get() is None else _answers.get())
    try:
        yield
    finally:
        _answers.reset(token)


def _ask(operation: Callable[..., T], *arguments: Any) -> T:
    if (answers := _answers.get()) is None:
        return operation(*arguments)
    if (operation, *arguments) not in answers:
        answers[operation, *arguments] = operation(*arguments)
    return answers[operation, *arguments]


class Status(NamedTuple):
    st_size: int


@dataclass(frozen=True, order=True)
class ObjectPath:
    """It has no `__fspath__`, so that nothing can take it for a local folder named `s3:`."""

    # Without a final slash.
    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "ObjectPath":
        return ObjectPath(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(self.url.rpartition("/")[0]) if split(self.url)[1] else self

    def with_name(self, name: str) -> "ObjectPath":
        return self.parent / name

    def absolute(self) -> "ObjectPath":
        return self

    def _siblings(self) -> Listing | None:
        """The parent's listing, if that costs nothing."""
        return None if self.parent == self else (_answers.get() or {}).get((operations.listing, self.parent.url))

    def _stored(self) -> Stored | None:
        if siblings := self._siblings():
            return next((one for one in siblings.objects if one.url == self.url), None)
        return None if self.parent == self else _ask(operations.find, self.url)

    def is_file(self) -> bool:
        return bool(self._stored())

    def is_dir(self) -> bool:
        siblings = self._siblings()
        return self.url in siblings.folders if siblings else bool(self.iterdir())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self) -> Status:
        if not (stored := self._stored()):
            raise FileNotFoundError(errno.ENOENT, "No such object", self.url)
        return Status(stored.size)

    def iterdir(self) -> list["ObjectPath"]:
        level = _ask(operations.listing, self.url)
        return [ObjectPath(url) for url in sorted({*level.folders, *(one.url for one in level.objects)})]

    def glob(self, pattern: str) -> Iterator["ObjectPath"]:
        """Each level of `pattern` costs a listing of each folder that matches so far."""
        first, slash, rest = pattern.partition("/")
        level = _ask(operations.listing, self.url)
        for url in level.folders + ([] if slash else [one.url for one in level.objects]):
            if fnmatchcase((path := ObjectPath(url)).name, first):
                yield from path.glob(rest) if rest else [path]

    def read_bytes(self) -> bytes:
        return _ask(operations.read, self.url)

    def read_range(self, start: int, length: int) -> bytes:
        return _ask(operations.read, self.url, start, length)

    def read_text(self, errors: str = "strict") -> str:
        return self.read_bytes().decode(errors=errors)

    def write_bytes(self, content: bytes) -> None:
        with Writer(self.url) as file:
            file.write(content)

    def touch(self) -> None:
        self.write_bytes(b"")

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is there once it holds an object."""

    def unlink(self, missing_ok: bool = False) -> None:
        operations.delete(self.url)
