"""Makes every client trust a company's certificate authority, whichever of the usual variables names it."""

import os
import ssl

from reprise.artifacts.errors import InputError

# httpx, Prefect and uv read the first, MLflow and boto3 the second, and curl the third.
_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def share_certificates() -> None:
    """A variable that is set keeps its value. Call it before Prefect is imported, which reads its own then."""
    if not (name := next(filter(os.environ.get, _VARIABLES), None)):
        return
    bundle = os.environ[name]
    if os.path.isdir(bundle):  # noqa: PTH112 (Path's raises without the right to look)
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(bundle)
    except OSError as error:
        problem = "holds no certificates in PEM format" if isinstance(error, ssl.SSLError) else "cannot be read"
        raise InputError(f"{name} is {bundle}, which {problem}. Name a bundle of certificates, or unset it.") from None
    os.environ.update({each: bundle for each in _VARIABLES if not os.environ.get(each)})
