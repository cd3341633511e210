"""The routes of the Hugging Face hub that downloads use, for repositories that are folders here."""

import hashlib
import json
import re
from functools import partial
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

from tests.engines.images.fixtures import serving

COMMIT = "c" * 40
PAGE = 1000
"""The most files that a repository's description, or a page of its tree, has."""


class Replying(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


class _Hub(Replying):
    def __init__(self, folders, *arguments):
        self.folders = folders
        super().__init__(*arguments)

    def do_GET(self):
        url = urlsplit(self.path)
        api, name, route = re.fullmatch(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(.*)", unquote(url.path)).groups()
        if not (folder := self.folders.get(name)):
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if not api:
            if not (file := folder / route.split("/", 3)[3]).is_file():
                return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            return self.reply(200, file.read_bytes(), {"X-Repo-Commit": COMMIT, "ETag": _id_of(file)})
        files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
        if not route.startswith("/tree/"):
            siblings = [{"rfilename": each} for each in list(files)[:PAGE]]
            return self.reply(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        page = list(files.items())[start : start + PAGE]
        tree = [{"type": "file", "path": path, "size": file.stat().st_size, "oid": _id_of(file)} for path, file in page]
        link = f'<https://{self.headers["Host"]}{url.path}?cursor={start + PAGE}>; rel="next"'
        return self.reply(200, json.dumps(tree).encode(), {"Link": link} if start + PAGE < len(files) else {})


def _id_of(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


def hub(folders):
    """Yields HOST:PORT. The folders are by their repositories' names."""
    return serving(partial(_Hub, folders))
