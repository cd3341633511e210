"""A chat server on loopback whose replies a test decides."""

import json
import re
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

from tests.engines.images.fixtures import serving


def said(content, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 7}}, {}


def blocks(request, name):
    """The text within each tag that starts with this name, and has the request's code."""
    text = request["messages"][-1]["content"]
    code = re.match(r"The code is (\w+)\.", text)[1]
    return [inner for _, inner in re.findall(rf"<({name}\w*-{code})>\n(.*?)\n</\1>", text, re.DOTALL)]


def by_stars(request):
    """A response earns a point for each `*` in it."""
    keys = request["response_format"]["json_schema"]["schema"]["required"][1:]
    return said(json.dumps(dict(zip(keys, (each.count("*") for each in blocks(request, "response")), strict=True))))


@contextmanager
def chat_server():
    """`replies` are given first, as (status, body, headers), and then those of `default`."""
    state = SimpleNamespace(replies=[], default=by_stars, received=[], times=[], last=None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            state.times.append(time.monotonic())
            state.received.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            state.last = self.path, self.headers["Authorization"]
            status, body, headers = state.replies.pop(0) if state.replies else state.default(request)
            if status:  # else the connection just closes
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with serving(Handler) as address:
        state.url = f"http://{address}/v1"
        yield state
