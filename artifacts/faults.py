"""Sorts the failures of all services into those that may pass, which are retried, and those that will not."""

import socket
import ssl
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import TypeVar

from reprise.artifacts.errors import InputError, RepriseError, TransientError

T = TypeVar("T")
BRIEF_SECONDS = 4.0
"""Enough for a gateway that fails some requests. An outage is waited out by the stage."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
_UNSUPPORTED = (HTTPStatus.NOT_IMPLEMENTED, HTTPStatus.HTTP_VERSION_NOT_SUPPORTED)
_UNTRUSTED = "Its certificate is not trusted. Set SSL_CERT_FILE to a bundle that has your certificate authority."


def is_transient(cause: BaseException | int) -> bool:
    """`cause` is an HTTP status, or the exception of any client library."""
    if isinstance(cause, int):
        return cause in _BUSY or (cause >= HTTPStatus.INTERNAL_SERVER_ERROR and cause not in _UNSUPPORTED)
    chain = list(_chain(cause))
    if any(map(_is_misconfigured, chain)):
        return False
    if any("(RequestTimeout)" in str(each) for each in chain):  # which S3 says with the status 400
        return True
    status = status_of(cause)
    return is_transient(status) if status else any(map(_is_lost_connection, chain))


def service_error(
    problem: str, cause: BaseException | int, advice: str = "", lasting: type[RepriseError] = InputError
) -> RepriseError:
    """The error to raise. `advice` is shown only if another try would not help."""
    if is_transient(cause):
        return TransientError(problem)
    if not isinstance(cause, int) and is_untrusted(cause):
        return InputError(f"{problem} {_UNTRUSTED}")
    return lasting(f"{problem} {advice}".rstrip())


def is_untrusted(error: BaseException) -> bool:
    """Whether the server's certificate did not verify. Some clients keep only the text of that error."""
    return any("CERTIFICATE_VERIFY_FAILED" in str(each) for each in _chain(error))


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an exception of httpx, requests or botocore, however it has been wrapped."""
    for each in _chain(error):
        reply = getattr(each, "response", None)
        if isinstance(reply, dict):
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(reply, "status_code", None)
        if status:
            return status
    return None


def retried(call: Callable[[], T], seconds: float = BRIEF_SECONDS) -> T:
    """Repeats a call that raises TransientError. The engine environment, which also needs this, has no tenacity."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while True:
        try:
            return call()
        except TransientError:
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """It ends at an error of Reprise's own, which was being handled when the request was made."""
    seen = set()
    while error and id(error) not in seen and not isinstance(error, RepriseError):
        seen.add(id(error))
        yield error
        error = getattr(error, "last_exception", None) or error.__cause__ or error.__context__  # the first is boto3's


def _is_misconfigured(error: BaseException) -> bool:
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_NONAME  # a resolver that is down gives another code
    is_not_tls = isinstance(error, ssl.SSLError) and "WRONG_VERSION_NUMBER" in str(error)
    return is_not_tls or is_untrusted(error) or "407 Proxy Auth" in str(error)


def _is_lost_connection(error: BaseException) -> bool:
    import httpx
    from huggingface_hub.errors import OfflineModeIsEnabled
    from urllib3 import exceptions

    own = (ConnectionError, TimeoutError, socket.gaierror, ssl.SSLEOFError)
    of_httpx = (httpx.TimeoutException, httpx.NetworkError, httpx.RemoteProtocolError, httpx.ProxyError)
    of_urllib3 = (exceptions.TimeoutError, exceptions.ProtocolError, exceptions.ProxyError, exceptions.MaxRetryError)
    return isinstance(error, (*own, *of_httpx, *of_urllib3)) and not isinstance(error, OfflineModeIsEnabled)
