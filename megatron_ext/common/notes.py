"""What a user should know about a job that can run all the same."""

from dataclasses import dataclass
from enum import Enum


class Level(Enum):
    NOTE = "note"
    WARNING = "warning"


@dataclass(frozen=True)
class Note:
    text: str
    level: Level = Level.NOTE

    def __str__(self) -> str:
        return f"{self.level.value}: {self.text}"


def warning(text: str) -> Note:
    return Note(text, Level.WARNING)
