"""Replies that a real Ray gives only on a busy machine, or behind a gateway."""

import httpx
import pytest

from reprise.artifacts.errors import EngineError, TransientError
from reprise.engines.accelerators import find_accelerator
from reprise.engines.accelerators.devices import DEVICE_TYPE_LABEL
from reprise.engines.pools import jobs_api
from reprise.engines.pools.base import DeviceRequest
from reprise.engines.pools.jobs_api import Node

NO_AGENT = httpx.Response(500, text="No available agent to submit job, please try again later.")
OUTAGE = httpx.Response(503, text="down")


def replying(replies, retry_seconds=0):
    api, transport = jobs_api.JobsApi("http://127.0.0.1", None), httpx.MockTransport(lambda _: replies.pop(0))
    api._http, api.retry_seconds = httpx.Client(base_url=api.address, transport=transport), retry_seconds
    return api


def test_a_job_waits_for_the_agent():
    replying(replies := [NO_AGENT, httpx.Response(200, json={})]).submit("job", "true", {})
    assert replies == []


def test_an_agent_that_never_comes_is_named(monkeypatch):
    monkeypatch.setattr(jobs_api, "_AGENT_SECONDS", 0)
    with pytest.raises(EngineError, match="No available agent"):
        replying([NO_AGENT]).submit("job", "true", {})


def test_an_id_that_is_taken_is_refused_unless_a_request_whose_reply_was_lost_took_it():
    exists = httpx.Response(500, text="Job with submission_id job already exists.")
    with pytest.raises(EngineError, match="exists"):
        replying([exists, NO_AGENT]).submit("job", "true", {})
    replying(replies := [OUTAGE, exists]).submit("job", "true", {})
    assert replies == []


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_reply_is_retried_but_not_by_a_poll(status):
    replies = [httpx.Response(status), httpx.Response(200, json={"status": "RUNNING"})]
    assert replying(list(replies), retry_seconds=60).status("job").status == "RUNNING"
    with pytest.raises(TransientError, match=f"HTTP {status}"):
        replying(list(replies), retry_seconds=60).poll("job")


@pytest.mark.parametrize(
    ("counts", "is_full"), [([8, 8], True), ([16], True), ([0, 9, 8], True), ([8, 4, 4], False), ([15], False)], ids=str
)
def test_each_nodes_share_must_be_on_one_node(counts, is_full):
    nodes = [Node({"NPU": count, "CPU": 64}, {DEVICE_TYPE_LABEL: "any"}) for count in counts]
    assert (DeviceRequest(find_accelerator("npu"), per_node=8, nodes=2).shortage(nodes) is None) == is_full
