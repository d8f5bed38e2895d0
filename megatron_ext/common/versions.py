"""Every stored format has a version, and its reader takes all versions up to its own."""

# The package's own.
RELEASE = "0.2.0"


def is_readable(version: object, newest: int) -> bool:
    return str(version) in map(str, range(1, newest + 1))
