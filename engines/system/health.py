"""Whether a server of ours answers, over plain HTTP."""

import ssl
from collections.abc import Mapping

import httpx

# A client that loaded certificates at each poll would slow the server's start.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def is_healthy(url: str, headers: Mapping[str, str] | None = None) -> bool:
    try:
        return httpx.get(url, headers=headers, timeout=5, trust_env=False, verify=_NO_CERTIFICATES).is_success
    except httpx.TransportError:
        return False
