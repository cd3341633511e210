"""The `http` reward, against a server on loopback."""

import json
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Grade, Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.system.processes import reserved_ports
from tests.engines.images.fixtures import serving

TOKEN = "the-judges-token"


@pytest.fixture(scope="module")
def server():
    state = SimpleNamespace()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(405 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
            self.end_headers()

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.received.append((self.headers["Authorization"], body))
            status, text = state.replies.pop(0)
            if status:  # else the connection just closes
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with serving(Handler) as address:
        state.reward = Reward(name="http", url=f"http://{address}/score", token_variable="JUDGE_TOKEN")
        yield state


@pytest.fixture
def service(server, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", TOKEN + "\n")
    monkeypatch.setattr("reprise.engines.rewards.builtin.http._PAUSES", (0, 0, 0))
    server.received = []
    return server


def test_sends_the_row_with_the_token_and_outlasts_a_busy_service(service):
    service.replies = [(503, ""), (None, ""), (429, ""), (200, '{"score": 0.5, "right": true}')]
    grade = CompositeReward(service.reward).grade(Submission("é\ud800", "7", "P", "S", '{"level": 5}'))
    body = {"response": "é\ud800", "answer": "7", "prompt": "P", "source": "S", "columns": {"level": 5}}
    assert grade == Grade(0.5, right=True)
    assert service.received == [(f"Bearer {TOKEN}", body | {"cut_off": False, "conversation": []})] * 4


def test_an_outage_is_waited_out_only_for_a_service_that_has_worked(service, monkeypatch):
    monkeypatch.setattr("reprise.engines.rewards.services.client._OUTAGE_PAUSE", 0)
    reward, outage = CompositeReward(service.reward), [(503, ""), (None, "")] * 10
    service.replies = [*outage[:4], (200, "1"), *outage, (200, "0.5"), *[(500, "")] * 4]
    assert [reward.grade(Submission("", "")).reward for _ in range(4)] == [None, 1, 0.5, None]
    assert service.replies == []


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([(500, "down")] * 4, "answered 500: down"),
        ([(403, f"{TOKEN} has expired")], "answered 403: [hidden] has expired"),
        ([(307, "")], "answered 307"),
        ([(200, "<html>")], "no JSON"),
        ([(200, json.dumps({"echo": TOKEN}))], "not a finite number"),
    ],
)
def test_a_bad_reply_is_an_error_that_keeps_the_token_secret(service, capsys, replies, message):
    service.replies = list(replies)
    grade = CompositeReward(service.reward).grade(Submission("", ""))
    assert (grade.reward, message in grade.error, len(service.received)) == (None, True, len(replies))
    assert TOKEN not in grade.error + capsys.readouterr().err


def test_the_check_finds_a_missing_token_a_wrong_one_and_a_service_that_is_down(service, monkeypatch):
    CompositeReward(service.reward).check_reachable()
    with reserved_ports(1) as (port,), pytest.raises(InputError, match="Cannot reach"):
        CompositeReward(Reward(name="http", url=f"http://127.0.0.1:{port}")).check_reachable()
    for token, message in (
        ("", "JUDGE_TOKEN, which is not set"),
        ("not-the-token", "wants another"),
        ("a\nb", "no HTTP"),
    ):
        monkeypatch.setenv("JUDGE_TOKEN", token)
        with pytest.raises(InputError, match=message):
            CompositeReward(service.reward).check_reachable()
