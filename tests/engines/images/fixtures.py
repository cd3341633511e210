"""Small wheels, patches and servers for the tests of builds."""

import base64
import hashlib
import json
import shutil
import subprocess
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

PASSWORD = "correct-horse-battery"
IDENTITY_TOKEN = "a-refresh-token"
BASIC = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()


def write_wheel(folder, name, version, requires=""):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    file = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", f"version = {version}\n")
        wheel.writestr(f"{info}/METADATA", metadata + (requires and f"Requires-Dist: {requires}\n"))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return file


def write_source(folder, name, version, tally):
    """A source distribution, whose build adds a line to the file `tally`."""
    wheel = write_wheel(source := folder / f"{name}-{version}", name, version)
    (source / "PKG-INFO").write_text(f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n")
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]\n'
    )
    (source / "own.py").write_text(
        f"import shutil\ndef build_wheel(folder, *_, **__):\n    print('built', file=open({str(tally)!r}, 'a'))\n"
        f"    shutil.copy({wheel.name!r}, folder)\n    return {wheel.name!r}\n"
    )
    shutil.make_archive(source, "gztar", folder, source.name)
    shutil.rmtree(source)


def commit_wheel(repository, name, version):
    """Gives its commit, which is not the newest."""
    git = ["git", "-C", repository, "-c", "user.name=me", "-c", "user.email=me@example.org"]
    for each in (version, version + 1):
        write_wheel(repository, name, each)
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=more"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD~"], text=True).strip()


def write_patch(file, package, old, new):
    """As git writes it in a repository that keeps the package in python/."""
    path = f"python/{package}/__init__.py"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n")
    return file


@contextmanager
def serving(handler):
    """Yields HOST:PORT."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class _PrivateFiles(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] == BASIC:
            return super().send_head()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="files"')
        self.send_header("Content-Length", "0")
        return self.end_headers()

    def log_message(self, *_):
        pass


def private_files(folder):
    """A folder behind a password. With a folder for each package, it is an index."""
    return serving(partial(_PrivateFiles, directory=folder))


def digest_of_file(file):
    return f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"


_REFRESH = {"grant_type": "refresh_token", "refresh_token": IDENTITY_TOKEN, "service": "site"}


class _Registry(BaseHTTPRequestHandler):
    def __init__(self, manifests, *arguments):
        self.manifests = manifests
        super().__init__(*arguments)

    def handle(self):
        if self.rfile.peek(1)[:1] in (b"G", b"P"):  # not TLS
            super().handle()

    def do_GET(self):
        given, manifest = self.headers["Authorization"], self.manifests / self.path.rpartition("/")[2]
        if self.path.startswith("/token?"):
            is_owner = given == BASIC and "scope=repository%3Ateam%2Fengines%3Apull" in self.path
            token = "pusher" if self.path.endswith("%2Cpush") else "owner"
            self.reply(200, json.dumps({"token": token if is_owner else "nobody"}).encode())
        elif given != "Bearer owner" or not any(self.manifests.iterdir()):
            self.reply(401)
        elif manifest.exists():
            self.reply(200, manifest.read_bytes())
        else:
            self.reply(404)

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if self.path == "/v2/team/engines/blobs/uploads/":
            self.reply(202 if self.headers["Authorization"] == "Bearer pusher" else 401)
        elif form.get("client_id") and form.items() >= _REFRESH.items():
            self.reply(200, b'{"access_token": "owner"}')
        else:
            self.reply(401)

    def reply(self, status, body=b"{}"):
        host = self.headers["Host"]
        scheme = "http" if host.startswith("127.") else "https"
        self.send_response(status)
        self.send_header("WWW-Authenticate", f'Bearer realm="{scheme}://{host}/token",service="site"')
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def token_registry(manifests):
    """Has the private repository team/engines, with a tag for each file in the folder."""
    manifests.mkdir()
    return serving(partial(_Registry, manifests))
