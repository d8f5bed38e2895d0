"""Which words are the URLs of objects, and what such a URL may hold."""

import re

from megatron_ext.common.errors import InputError
from megatron_ext.common.text import without_secrets

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


def is_object_url(word: object) -> bool:
    return str(word).startswith(("s3://", "gs://", "az://"))


def url_problem(url: str) -> str | None:
    """What to say after a flag's name. In a pattern a ? is fine, and a query is known by its =."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    if "@" in bucket or ":" in bucket or re.search(r"(?s)\?.*=", rest):
        return (
            f"{scheme}://... holds a user, a password or a query; give only {scheme}://BUCKET/PATH, and put the "
            "credentials and the endpoint in the environment"
        )
    if not _BUCKET.fullmatch(bucket):
        return f"{scheme}://... names no bucket; write it as {scheme}://BUCKET/PATH"
    if key and ({"", ".", ".."} & set(key.removesuffix("/").split("/")) or not key.isprintable()):
        return f"{without_secrets(url)!r} has //, . or .. in its path, or a character that cannot be printed; remove it"
    return None


def split(url: str) -> tuple[str, str]:
    """The bucket's URL, and the key."""
    if problem := url_problem(url):
        raise InputError(problem)
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key.removesuffix("/")
