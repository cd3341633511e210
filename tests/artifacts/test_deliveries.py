"""The webhook, the thread that delivers, and what must not be in any message."""

import threading

import pytest

from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.redaction import without_secrets
from reprise.artifacts.tracking.background import BackgroundSender
from reprise.artifacts.tracking.webhook import WEBHOOK_VARIABLE, WebhookOutbox
from tests.webhook import TOKEN, webhook


def test_notices_wait_out_an_outage_in_order_and_stay_text(tmp_path, monkeypatch):
    warnings = []
    with webhook() as hook:
        monkeypatch.setenv(WEBHOOK_VARIABLE, hook.url)
        notices = WebhookOutbox(tmp_path, "abc")
        notices.add("alarm", "refused for good")
        notices.add("failure", f"<!channel> & {hook.url}", stage="train")
        notices.add("verdict", "promoted")
        monkeypatch.setattr("reprise.artifacts.tracking.webhook.retried", lambda call: call())  # a long outage
        hook.statuses += [404, 503]
        sender = BackgroundSender("The webhook", lambda: notices.send(warnings.append), warnings.append)
        assert [sender.flush(30), sender.flush(30), sender.flush(30)] == [False, True, True]
        sender.close()
    assert [(each["event"], each["run"]) for each in hook.received] == [("failure", "abc"), ("verdict", "abc")]
    assert hook.received[0]["text"] == "Reprise run abc: &lt;!channel&gt; &amp; [hidden]"
    assert len(warnings) == 2 and "404" in warnings[0] and "503" in warnings[1] and TOKEN not in str(warnings)


def test_a_webhook_that_is_no_url_is_refused_without_showing_it(tmp_path, monkeypatch):
    monkeypatch.setenv(WEBHOOK_VARIABLE, "hooks.invalid/hunter2")
    with pytest.raises(InputError, match=f"{WEBHOOK_VARIABLE} is not a URL") as raised:
        WebhookOutbox(tmp_path, "abc")
    assert "hunter2" not in str(raised.value)


def test_a_service_that_hangs_holds_nobody_up():
    release = threading.Event()
    sender = BackgroundSender("It", release.wait, pytest.fail)
    assert not sender.flush(0.05)
    release.set()
    assert sender.flush(30)
    sender.close()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("401 for hf_hunter2.", "401 for [hidden]."),
        ("at https://me:pw@host/a", "at https://host/a"),
        (
            "'https://h/a?x=1&access_token=abc&X-Amz-Signature=def'",
            "'https://h/a?x=1&access_token=[hidden]&X-Amz-Signature=[hidden]'",
        ),
        ("what is the key=value of /tmp, 4096 or yes?", "what is the key=value of /tmp, 4096 or yes?"),
    ],
)
def test_secrets_are_hidden_and_nothing_else(monkeypatch, text, shown):
    for name, value in {"HF_TOKEN": "hf_hunter2", "PWD": "/tmp", "MAX_TOKENS": "4096", "USE_AUTH": "yes"}.items():
        monkeypatch.setenv(name, value)
    assert without_secrets(text) == str(EngineError(text)) == shown
