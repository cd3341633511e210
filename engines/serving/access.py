"""Where the chat server listens, and which requests it lets in."""

import errno
import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from reprise.artifacts.errors import InputError
from reprise.engines.chat.openai import ApiError
from reprise.engines.system.access import is_same

KEY_VARIABLE = "REPRISE_SERVE_KEY"
_BACKLOG = 1024


@dataclass(frozen=True)
class Access:
    """An address that other machines can reach needs a key. On loopback, the key may be empty."""

    host: str
    """As the user wrote it."""
    port: int
    family: socket.AddressFamily
    address: str
    key: str = field(repr=False)

    @classmethod
    def of(cls, host: str, port: int, key: str) -> "Access":
        if not 0 <= port < 65536:
            raise InputError(f"--port is {port}. Give one from 1 to 65535, or 0 for any that is free.")
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        except (OSError, UnicodeError):
            raise InputError(f"--host is `{host}`, which is no address. Give one of this machine's.") from None
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} has characters that a header cannot carry. Use printable ASCII.")
        if not key and not _is_loopback(str(address[0])):
            raise InputError(
                f"Other machines can reach {host}, so clients must give a key. Set {KEY_VARIABLE} to one, "
                "or leave out --host."
            )
        return cls(host, port, family, str(address[0]), key)

    def listen(self) -> socket.socket:
        """Connections wait in its queue until the server takes it over."""
        try:
            return socket.create_server((self.address, self.port), family=self.family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(f"Port {self.port} is in use. Give another with --port.") from None
            raise InputError(f"Cannot listen on {self.host}, port {self.port}: {error.strerror}.") from None

    def url(self, port: int) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{port}/v1"

    def require_local_origin(self, headers: Mapping[str, str]) -> None:
        """A web page could otherwise reach loopback through the user's browser."""
        if _is_loopback(self.address):
            for name, url in [("Host", f"//{headers.get('Host', '')}"), ("Origin", headers.get("Origin"))]:
                if url is not None and not self._is_local(url):
                    raise ApiError(f"This server is on loopback, and the {name} header names another machine.", 403)

    def has_key(self, headers: Mapping[str, str]) -> bool:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        return not self.key or (is_same(given.strip(), self.key) and scheme.lower() == "bearer")

    def _is_local(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
            return name in ("localhost", self.host.lower()) or _is_loopback(name)
        except ValueError:
            return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
