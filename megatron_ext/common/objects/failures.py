"""obstore's errors, in words of our own. Its text is never passed on, since it can hold a key or a signature."""

import errno
import re

from megatron_ext.common.objects.environment import no_credentials, service_of

_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound|InvalidBucketName")
_WRONG_KEY = re.compile(r"InvalidAccessKeyId|SignatureDoesNotMatch|\w*Token\w*|\w*Authentication\w*|InvalidSecurity")
_WRONG_REGION = re.compile(r"AuthorizationHeaderMalformed|PermanentRedirect|InvalidRegion|IllegalLocation\w*")


class StoreError(OSError):
    """The store did not do what was asked. That says nothing about the object."""


class Unreachable(StoreError):
    """It may pass."""


class Denied(StoreError, PermissionError):
    pass


class WrongCredentials(Denied):
    pass


class NoBucket(StoreError, NotADirectoryError):
    pass


class Changed(OSError):
    """The object no longer has the ETag that was given."""


class PastTheEnd(OSError):
    pass


def translated(error: Exception, url: str) -> OSError:
    text, _, details = str(error).partition("\n\nDebug source:")
    kind, service = type(error).__name__, service_of(url)
    status = int(found[1]) if (found := re.search(r"non-2xx status code: (\d{3})", text)) else 0
    code = found[1] if (found := re.search(r"<Code>([A-Za-z]{1,50})</Code>", text)) else ""
    answer = " ".join(map(str, filter(None, (status, code))))
    variable, endpoint = service.endpoint()
    server = endpoint or "the store"
    if re.search(r"/latest/(api/token|meta-data)|computeMetadata|/oauth2/|token request", text):
        return Unreachable(errno.EACCES, no_credentials(url), url)
    if _NO_BUCKET.fullmatch(code):
        return NoBucket(errno.ENOTDIR, f"{server} has no such bucket; create it, or check its name", url)
    if _WRONG_REGION.fullmatch(code) or "redirect without LOCATION" in text:
        return NoBucket(errno.ENOTDIR, "the bucket is in another region; export AWS_REGION with that one", url)
    if _WRONG_KEY.fullmatch(code) or status == 401:
        message = f"{server} refuses the credentials ({answer}); export valid ones in {service.credentials}"
        return WrongCredentials(errno.EACCES, message, url)
    if status == 403:
        message = f"access is denied ({answer}); check {service.credentials}, and what they allow in this bucket"
        return Denied(errno.EACCES, message, url)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", url)
    if code != "ConditionalRequestConflict" and kind == "AlreadyExistsError":
        return FileExistsError(errno.EEXIST, "The object exists", url)
    if kind == "PreconditionError":
        return Changed(errno.ESTALE, "it has been replaced since it was opened; start again", url)
    if status == 416:
        return PastTheEnd(errno.EINVAL, "the object is shorter than that", url)
    if "InvalidCertificate" in details:
        message = f"the certificate of {server} is not trusted; export SSL_CERT_FILE with its authority's"
        return WrongCredentials(errno.EACCES, message, url)
    is_busy = status in (408, 409, 429, 500, 502, 503, 504) or code in ("RequestTimeout", "InternalError", "SlowDown")
    if is_busy or (not status and re.search(r"HTTP error|HttpError", text + details)):
        cause = f"answers only {answer}" if status else "does not answer"
        return Unreachable(errno.EHOSTUNREACH, f"{server} {cause}; check {variable} and the network", url)
    if status:
        return StoreError(errno.EIO, f"{server} answers {answer}; check {variable}, and the bucket's settings", url)
    return StoreError(errno.EIO, f"the request failed ({kind}); check the variables {service.prefix}*", url)
