"""Makes every client trust a company's certificate authority, whichever of the usual variables names it."""

import os
import ssl

from reprise.artifacts.errors import InputError

# httpx, Prefect and uv read the first, MLflow and boto3 the second, and curl the third.
_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def share_certificates() -> None:
    """A variable that is set keeps its value. Call it before Prefect is imported, which reads its own then."""
    bundles = [os.environ[name] for name in _VARIABLES if os.path.isfile(os.environ.get(name, ""))]  # noqa: PTH113
    if named := os.environ.get("SSL_CERT_FILE"):
        try:  # or httpx would fail without a name for the file, even on loopback
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(named)
        except OSError as error:
            problem = "holds no certificates in PEM format" if isinstance(error, ssl.SSLError) else "cannot be read"
            raise InputError(f"SSL_CERT_FILE is {named}, which {problem}. Name a bundle, or unset it.") from None
    if bundles:
        os.environ.update({name: bundles[0] for name in _VARIABLES if not os.environ.get(name)})
