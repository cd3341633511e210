"""Answers that a real Ray gives only on a busy machine."""

import httpx
import pytest

from reprise.artifacts.errors import EngineError
from reprise.engines.pools import jobs_api

NO_AGENT = httpx.Response(500, text="No available agent to submit job, please try again later.")


def submit_to(answers):
    api, transport = jobs_api.JobsApi("http://127.0.0.1", None), httpx.MockTransport(lambda _: answers.pop(0))
    api._http = httpx.Client(base_url=api.address, transport=transport)
    api.submit("job", "true", {})


def test_a_job_waits_for_the_agent():
    submit_to(answers := [NO_AGENT, httpx.Response(200, json={})])
    assert answers == []


def test_an_agent_that_never_comes_is_named(monkeypatch):
    monkeypatch.setattr(jobs_api, "_AGENT_SECONDS", 0)
    with pytest.raises(EngineError, match="No available agent"):
        submit_to([NO_AGENT])


def test_no_other_refusal_is_repeated():
    with pytest.raises(EngineError, match="exists"):
        submit_to([httpx.Response(500, text="Job with submission_id job already exists."), NO_AGENT])
