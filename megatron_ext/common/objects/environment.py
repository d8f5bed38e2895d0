"""The variables from which obstore takes its endpoint and credentials. No message here shows a value but the host."""

import os
import re
from dataclasses import dataclass

from megatron_ext.common.errors import InputError


@dataclass(frozen=True)
class Service:
    prefix: str
    endpoint_variables: tuple[str, ...]
    credentials: str

    def endpoint(self) -> tuple[str, str]:
        """The variable that sets it, and its value."""
        given = ((name, os.environ[name]) for name in self.endpoint_variables if name in os.environ)
        return next(given, (self.endpoint_variables[0], ""))


_SERVICES = {
    "s3": Service(
        "AWS_",
        ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    ),
    "gs": Service("GOOGLE_", ("GOOGLE_BASE_URL",), "GOOGLE_APPLICATION_CREDENTIALS"),
    "az": Service(
        "AZURE_",
        ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
    ),
}
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_OTHER_AWS_SOURCES = ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE")


def service_of(url: str) -> Service:
    return _SERVICES[url.partition(":")[0]]


def no_credentials(url: str) -> str:
    return f"no credentials were found; export {service_of(url).credentials}"


def check(url: str) -> None:
    """obstore panics on an endpoint or a key that no request can hold."""
    service = service_of(url)
    for name in service.endpoint_variables:
        if name in os.environ and not _ENDPOINT.fullmatch(os.environ[name]):
            raise InputError(f"{url}: {name} must be like https://HOST:PORT, with no user, password or query")
    if service.prefix != "AWS_":
        return
    for name in (*_AWS_KEYS, "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
        if not re.fullmatch(r"[\w-]*" if "REGION" in name else r"[ -~]*", os.environ.get(name, ""), re.ASCII):
            raise InputError(f"{url}: {name} holds a line break or another stray character; export it again")
    if all(map(os.environ.get, _AWS_KEYS)):
        return
    # obstore does not know this variable of AWS's, and would ask the machine's metadata service all the same.
    has_no_role = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    has_other_source = any(name.startswith(_OTHER_AWS_SOURCES) for name in os.environ)
    if any(name in os.environ for name in _AWS_KEYS) or (has_no_role and not has_other_source):
        raise InputError(f"{url}: {no_credentials(url)}")
