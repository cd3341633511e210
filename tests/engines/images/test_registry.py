"""Logging in to a registry, as the distribution project's token specification has it."""

import json

import pytest

from reprise.artifacts.errors import InputError
from reprise.engines.images.registry import Repository
from tests.engines.images.fixtures import IDENTITY_TOKEN, digest_of_file
from tests.engines.images.site import stand_in_site


@pytest.fixture
def site(tmp_path, monkeypatch):
    with stand_in_site(tmp_path, monkeypatch) as site:
        (tmp_path / "manifests/one").write_text("{}")
        site.digest, site.host = digest_of_file(tmp_path / "manifests/one"), site.repository.partition("/")[0]
        yield site


def store_login(site, **config):
    (site.folder / ".docker/config.json").write_text(json.dumps(config))


def test_an_identity_token_logs_in_from_the_file_and_from_a_helper(site):
    # As `az acr login` writes it, beside a user without a password.
    store_login(site, auths={site.host: {"auth": "MDAwMDo=", "identitytoken": IDENTITY_TOKEN}})
    assert Repository(site.repository).digest_of("one") == site.digest
    helper = site.folder / "bin/docker-credential-vault"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': '<token>', 'Secret': IDENTITY_TOKEN})}'")
    helper.chmod(0o755)
    store_login(site, credsStore="vault")
    assert Repository(site.repository).digest_of("one") == site.digest


def test_an_identity_token_that_has_expired_is_refused_and_not_shown(site):
    store_login(site, auths={site.host: {"identitytoken": "hunter2"}})
    with pytest.raises(InputError, match="docker login") as refusal:
        Repository(site.repository).digest_of("one")
    assert "hunter2" not in str(refusal.value)


def test_the_right_to_push_is_tried(site):
    Repository(site.repository).require_pushable()
    store_login(site, auths={site.host: {"identitytoken": IDENTITY_TOKEN}})  # which may only pull
    with pytest.raises(InputError, match=r"refuses access to .*push"):
        Repository(site.repository).require_pushable()


def test_the_digest_is_found_though_a_fifth_of_the_requests_fail(site, company):
    host = company.publish("registry", site.host).removeprefix("https://")
    store_login(site, auths={host: {"identitytoken": IDENTITY_TOKEN}})
    company.failing = 0.2
    assert {Repository(f"{host}/team/engines").digest_of("one") for _ in range(25)} == {site.digest}
    assert company.count("registry", "failed") > 3
