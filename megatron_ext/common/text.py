"""Numbers, tables and users' text, formatted for a terminal or a log."""

import re
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a sample cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= base and power < len(units) - 1:
        value /= base
        power += 1
    return f"{value:.{1 if power else 0}f}{units[power]}"


def count(value: float) -> str:
    return _scaled(value, 1000, ("", "K", "M", "B", "T"))


def size(value: float) -> str:
    return _scaled(value, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{days}d {hour}h" if days else f"{hour}:{minute:02}:{second:02}"


def plural(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{ending}"


def ranges(numbers: Sequence[int]) -> str:
    """Rising numbers as runs: `0-3, 8`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def table(rows: Sequence[Sequence[object]], indent: str = "  ") -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells)


def without_secrets(text: str) -> str:
    """Takes the user, the password and the query out of each URL. A secret key may hold a slash."""
    text = re.sub(r"(://)(?:[^\s/@]*|[^\s/:]*:\S*)@", r"\1...@", text)
    return re.sub(r"(://[^\s?]*)\?[^\s=]*=[^\s'\"]*", r"\1?...", text)
