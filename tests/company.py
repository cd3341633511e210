"""A company's network on loopback: servers whose names only its proxy knows, behind its own certificate authority.

The proxy can fail a share of the requests in all the usual ways, and cut a server off for a while.
"""

import asyncio
import random
import ssl
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import trustme

DOMAIN = "company.test"
FAULTS = (429, 500, 502, 503, 504, "dropped", "reply lost")


@dataclass
class Route:
    address: str
    token: str | None
    """Which a gateway demands, and then replaces with `login`."""
    login: str | None
    down_until: float = 0


class Company:
    def __init__(self, folder):
        self.failing, self.faults, self.seen = 0.0, FAULTS, Counter()
        self._routes, self._authority, self._random = {}, trustme.CA(), random.Random(0)
        self.bundle = folder / "company.pem"
        self._authority.cert_pem.write_to_path(self.bundle)

    def publish(self, name, address, token=None, login=None):
        """Gives the server at this URL on loopback a name. Returns its new URL."""
        self._routes[f"{name}.{DOMAIN}"] = Route(address if "://" in address else f"http://{address}", token, login)
        return f"https://{name}.{DOMAIN}"

    def cut_off(self, name, seconds):
        self._routes[f"{name}.{DOMAIN}"].down_until = time.monotonic() + seconds

    def count(self, name, outcome):
        """Of requests that were `passed`, `failed` or met an `outage`."""
        return self.seen[f"{name}.{DOMAIN}", outcome]

    async def _connect(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            host = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().partition(":")[0]
            if host in self._routes:  # it passes nothing on to any other host
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
                self._authority.issue_cert(host).configure_cert(context)
                await writer.start_tls(context)
                await self._request(host, reader, writer)
                await writer.drain()
        writer.close()

    async def _request(self, host, reader, writer):
        route, lines = self._routes[host], (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines[1:])}
        fault = self._random.choice(self.faults) if self._random.random() < self.failing else None
        is_down = time.monotonic() < route.down_until
        self.seen[host, "outage" if is_down else "failed" if fault else "passed"] += 1
        if is_down:
            fault = self._random.choice((503, "dropped"))
        elif route.token and not fault and headers.get("authorization") != f"Bearer {route.token}":
            fault = 401
        if isinstance(fault, int):
            if "expect" not in headers:
                await reader.readexactly(int(headers.get("content-length", 0)))
            writer.write(f"HTTP/1.1 {fault} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
        elif fault != "dropped":
            # One request for each connection, so that each can fail.
            headers |= {} if "upgrade" in headers else {"connection": "close"}
            headers |= {"authorization": route.login, "host": "127.0.0.1"} if route.login else {}
            head = "\r\n".join([lines[0], *(f"{name}: {value}" for name, value in headers.items()), "", ""])
            await _forward(urlsplit(route.address), head.encode(), reader, None if fault else writer)


async def _forward(url, head, reader, writer):
    """Without a writer, the server does the work and its reply is lost."""
    tls = ssl._create_unverified_context() if url.scheme == "https" else None
    replies, requests = await asyncio.open_connection(url.hostname, url.port, ssl=tls)
    requests.write(head)
    sending = asyncio.create_task(_copy(reader, requests))
    try:
        await (_copy(replies, writer) if writer else replies.read(1))
    finally:
        sending.cancel()
        requests.close()


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


@contextmanager
def company_network(folder):
    """Its `variables` are all that a client is told."""
    company, loop = Company(folder), asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(company._connect, "127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    company.variables = {"HTTPS_PROXY": proxy, "https_proxy": proxy, "SSL_CERT_FILE": str(company.bundle)}
    company.variables |= dict.fromkeys(("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), "")
    company.variables |= dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1")
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()

    async def stop():
        server.close()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    try:
        yield company
    finally:
        asyncio.run_coroutine_threadsafe(stop(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
