"""Asks a registry for an image's digest, with the login that docker, podman or buildah has stored."""

import base64
import hashlib
import json
import os
import re
import ssl
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from reprise.artifacts.errors import EngineError, InputError, TransientError
from reprise.artifacts.faults import is_transient, retried, service_error

_SECONDS = 20
_MANIFESTS = ", ".join(
    [
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    ]
)
_IDENTITY_TOKEN = "<token>"
"""The user name that marks a login's secret as an OAuth refresh token, in docker's credential helpers."""
_HUB, _HUB_API, _HUB_LOGIN = "docker.io", "registry-1.docker.io", "https://index.docker.io/v1/"


@dataclass(frozen=True)
class Repository:
    """A repository of an OCI registry, named HOST/PATH."""

    name: str
    insecure: bool = False

    @property
    def host(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_insecure(self) -> bool:
        """As in docker, a registry on this machine needs no certificate."""
        return self.insecure or bool(re.fullmatch(r"(localhost|127(\.\d+){3})(:\d+)?", self.host))

    def digest_of(self, tag: str) -> str | None:
        """None if the registry has no such image."""
        reply = retried(lambda: self._ask("GET", f"manifests/{tag}", "pull"))
        if reply.status_code == httpx.codes.NOT_FOUND:
            return None
        if not reply.is_success or "json" not in reply.headers.get("content-type", ""):
            raise EngineError(f"{self.host} answered {reply.status_code}, and no manifest, for {self.name}:{tag}.")
        return f"sha256:{hashlib.sha256(reply.content).hexdigest()}"

    def require_pushable(self) -> None:
        """Opens an upload, and sends nothing. A registry drops such an upload by itself."""
        reply = retried(lambda: self._ask("POST", "blobs/uploads/", "pull,push"))
        if reply.status_code != httpx.codes.ACCEPTED:
            raise InputError(f"{self.host} answered {reply.status_code} to an upload to {self.name}. Create it there.")

    def _ask(self, method: str, route: str, actions: str) -> httpx.Response:
        try:
            with httpx.Client(verify=self._tls_settings(), timeout=_SECONDS, follow_redirects=True) as client:
                reply = self._logged_in_reply(client, method, route, actions)
        except httpx.HTTPError as error:
            problem = (
                f"The registry {self.host} gave no answer: {error or type(error).__name__}. Check its address. "
                "If it has no valid certificate, set `image.insecure_registry`."
            )
            raise service_error(problem, error) from None
        if reply.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise InputError(
                f"The registry refuses access to {self.name} ({actions}). Check the name, and log in with "
                f"`docker login {self.host}`, or the same command of podman or buildah."
            )
        if is_transient(reply.status_code):
            raise TransientError(f"The registry {self.host} answered {reply.status_code} for {self.name}.")
        return reply

    def _logged_in_reply(self, client: httpx.Client, method: str, route: str, actions: str) -> httpx.Response:
        """Asks without a login first, and then follows the registry's challenge: Basic, or a bearer token."""
        path = self.name.partition("/")[2]
        place = f"{_HUB_API if self.host == _HUB else self.host}/v2/{path}/{route}"
        url, headers = f"https://{place}", {"Accept": _MANIFESTS}
        try:
            reply = client.request(method, url, headers=headers)
        except httpx.ConnectError:
            if not self.is_insecure:
                raise
            url = f"http://{place}"
            reply = client.request(method, url, headers=headers)
        if reply.status_code != httpx.codes.UNAUTHORIZED:
            return reply

        login, challenge = _stored_login(self.name), reply.headers.get("www-authenticate", "")
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not (challenge.lower().startswith("bearer") and "realm" in fields):
            return client.request(method, url, headers=headers, auth=login) if login else reply
        wanted = {"service": fields.get("service", ""), "scope": f"repository:{path}:{actions}"}
        if login and login[0] == _IDENTITY_TOKEN:
            form = {"grant_type": "refresh_token", "refresh_token": login[1], "client_id": "reprise", **wanted}
            grant = client.post(fields["realm"], data=form, follow_redirects=False)
        else:
            grant = client.get(httpx.URL(fields["realm"]).copy_merge_params(wanted), auth=login)
        if is_transient(grant.status_code):
            return grant
        with suppress(ValueError):
            if grant.is_success and (token := grant.json().get("token") or grant.json().get("access_token")):
                reply = client.request(method, url, headers={**headers, "Authorization": f"Bearer {token}"})
                # Until its first push, some registries refuse to show a repository even to its owner.
                if login and method == "GET" and reply.status_code == httpx.codes.UNAUTHORIZED:
                    return httpx.Response(httpx.codes.NOT_FOUND)
        return reply

    def _tls_settings(self) -> ssl.SSLContext | bool:
        if self.is_insecure:
            return False
        context = ssl.create_default_context()
        for folder in (Path("/etc/docker"), Path("/etc/containers"), Path.home() / ".config" / "containers"):
            for certificate in (folder / "certs.d" / self.host).glob("*.crt"):
                with suppress(OSError):
                    context.load_verify_locations(certificate)
        return context


def pinned_reference(reference: str, insecure: bool) -> str:
    """Turns NAME:TAG into NAME@sha256:DIGEST, so that every node runs the same image even if the tag moves."""
    named, _, digest = reference.partition("@")
    folder, _, last = named.rpartition("/")
    last, _, tag = last.partition(":")
    repository = Repository(f"{folder}/{last}", insecure)
    if not (found := digest or repository.digest_of(tag or "latest")):
        raise InputError(f"`image.prebuilt` is {reference}, which {repository.host} does not show. Check name and tag.")
    return f"{repository.name}@{found}"


def _login_files() -> list[Path]:
    variable = os.environ.get
    runtime = variable("XDG_RUNTIME_DIR")
    return [
        *([Path(named)] if (named := variable("REGISTRY_AUTH_FILE")) else []),
        Path(runtime, "containers/auth.json") if runtime else Path(f"/run/containers/{os.getuid()}/auth.json"),
        Path(variable("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json"),
        Path(variable("DOCKER_CONFIG") or Path.home() / ".docker", "config.json"),
    ]


def _stored_login(repository: str) -> tuple[str, str] | None:
    parts = repository.split("/")
    host = _HUB_LOGIN if parts[0] == _HUB else parts[0]
    # podman can log in to a part of a registry.
    names = [*("/".join(parts[:count]) for count in range(len(parts), 0, -1)), host, f"https://{host}"]
    for file in _login_files():
        with suppress(OSError, ValueError, KeyError, AttributeError, subprocess.SubprocessError):
            stored = json.loads(file.read_bytes())
            for name in names:
                if token := stored.get("auths", {}).get(name, {}).get("identitytoken"):
                    return _IDENTITY_TOKEN, token
                if encoded := stored.get("auths", {}).get(name, {}).get("auth"):
                    user, _, password = base64.b64decode(encoded).decode().partition(":")
                    return user, password
            if helper := stored.get("credHelpers", {}).get(host) or stored.get("credsStore"):
                command = [f"docker-credential-{helper}", "get"]
                given = subprocess.run(command, input=host.encode(), capture_output=True, timeout=_SECONDS, check=True)
                login = json.loads(given.stdout)
                return login["Username"], login["Secret"]
    return None
