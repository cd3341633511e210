"""How failures are sorted, with the real exceptions of each client library."""

import os
import socket

import httpx
import pytest
import requests
import urllib3
from boto3.exceptions import RetriesExceededError
from botocore.exceptions import ClientError

from reprise.artifacts.certificates import share_certificates
from reprise.artifacts.errors import EngineError, InputError, TransientError
from reprise.artifacts.faults import is_transient, retried, service_error
from tests.watching import free_ports
from tests.webhook import webhook

CLIENTS = {
    "httpx": lambda url: httpx.post(url, json={}).raise_for_status(),
    "requests": lambda url: requests.post(url, json={}, timeout=60).raise_for_status(),
}


def error_of(call, *arguments):
    with pytest.raises(Exception) as raised:
        call(*arguments)
    return service_error("It failed.", raised.value, "Fix it.")


@pytest.fixture
def url(company):
    with webhook() as hook:
        yield company.publish("hook", hook.url)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "dropped", "reply lost", 400, 401, 403, 404, 413, 501])
def test_a_busy_or_lost_server_is_worth_another_try_and_a_refusal_is_not(company, url, client, fault):
    CLIENTS[client](url)
    company.failing, company.faults = 1, [fault]
    error = error_of(CLIENTS[client], url)
    is_refusal = fault in (400, 401, 403, 404, 413, 501)
    assert (type(error), "Fix it" in str(error)) == (InputError if is_refusal else TransientError, is_refusal)


@pytest.mark.parametrize("call", [*CLIENTS.values(), lambda url: urllib3.request("GET", url, retries=False)])
def test_a_server_that_is_not_listening_may_come_back(call):
    assert type(error_of(call, f"http://127.0.0.1:{free_ports(1)[0]}")) is TransientError


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("code", "kind"), [(socket.EAI_NONAME, InputError), (socket.EAI_AGAIN, TransientError)])
def test_a_name_that_does_not_exist_is_bad_input_and_a_resolver_that_is_down_is_not(monkeypatch, client, code, kind):
    def fail(*_, **__):
        raise socket.gaierror(code, "no address")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    monkeypatch.setenv("no_proxy", "*")
    assert type(error_of(CLIENTS[client], "http://server.invalid")) is kind


@pytest.mark.parametrize("client", CLIENTS)
def test_an_unknown_authority_is_named_with_the_variable(url, monkeypatch, client):
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name)
    error = error_of(CLIENTS[client], url)
    assert type(error) is InputError and "Set SSL_CERT_FILE" in str(error)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_any_one_of_the_usual_variables_serves_every_client(company, url, monkeypatch, variable):
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.setenv(name, str(company.bundle) * (name == variable))
    share_certificates()
    for call in CLIENTS.values():
        call(url)
    assert company.count("hook", "passed") == len(CLIENTS)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot be read"), ("no certificate", "holds no certificates")]
)
def test_a_bundle_that_cannot_work_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setenv("SSL_CERT_FILE", str(file := tmp_path / "bundle"))
    if content:
        file.write_text(content)
    with pytest.raises(InputError, match=f"SSL_CERT_FILE is {file}, which {message}"):
        share_certificates()
    assert os.environ.get("REQUESTS_CA_BUNDLE") != str(file)


def test_boto3s_own_ways_to_say_that_a_transfer_broke_off():
    timeout = {"Error": {"Code": "RequestTimeout"}, "ResponseMetadata": {"HTTPStatusCode": 400}}
    assert is_transient(ClientError(timeout, "PutObject"))
    assert is_transient(RetriesExceededError(ConnectionResetError()))


def test_the_failure_that_was_being_handled_does_not_colour_the_next():
    try:
        try:
            raise TransientError("earlier") from ConnectionResetError()
        except TransientError:
            int("later")
    except ValueError as error:
        assert not is_transient(error)


def test_only_a_transient_error_is_retried_and_not_for_ever():
    def call():
        raise errors.pop(0)

    errors = [TransientError("1"), TransientError("2"), EngineError("3"), TransientError("4"), TransientError("5")]
    with pytest.raises(EngineError, match="3"):
        retried(call)
    with pytest.raises(TransientError, match="4"):
        retried(call, seconds=0)
