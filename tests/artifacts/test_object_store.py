"""The object store's addresses and credentials, and a real S3 server behind an unreliable proxy."""

import json
import os
import shlex
import sys

import pytest

from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.store.object_store import ObjectStore
from tests.flows.team_servers import seaweed


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(file := tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return file


def signed():
    """Where a request would go, and the key and region that it is signed for. Nothing is sent."""

    class Stopped(Exception):
        pass

    def stop(request, **_):
        raise Stopped(request)

    store = ObjectStore("s3://models/team")
    store._client.meta.events.register("before-send", stop)
    with pytest.raises(Stopped) as stopped:
        store.require_writable()
    (request,) = stopped.value.args
    assert not [name for name in request.headers if "checksum" in name.lower() or "trailer" in name.lower()]
    key, _, region, *_ = request.headers["Authorization"].decode().partition("Credential=")[2].split("/")
    return request.url.removesuffix("/team/.reprise"), key, region


@pytest.mark.parametrize(
    ("host", "address", "region"),
    [
        ("obs.cn-north-4.myhuaweicloud.com", "models.{}", "cn-north-4"),
        ("oss-cn-hangzhou.aliyuncs.com", "models.{}", "cn-hangzhou"),
        ("s3.oss-cn-hangzhou-internal.aliyuncs.com", "models.{}", "cn-hangzhou"),
        ("cos.ap-beijing.myqcloud.com", "models.{}", "ap-beijing"),
        ("minio.invalid:9000", "{}/models", "us-east-1"),
    ],
)
def test_each_store_is_addressed_as_it_demands(monkeypatch, host, address, region):
    for name, value in {"ENDPOINT_URL": f"https://{host}", "ACCESS_KEY_ID": "me", "SECRET_ACCESS_KEY": "x"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert signed() == (f"https://{address.format(host)}", "me", region)


def test_a_profile_gives_the_address_its_style_the_region_and_the_credentials(config, monkeypatch):
    login = json.dumps({"Version": 1, "AccessKeyId": "from-the-vault", "SecretAccessKey": "x"})
    config.write_text(
        "[profile team]\nregion = east\nendpoint_url = https://obs.invalid\ns3 =\n  addressing_style = virtual\n"
        f"credential_process = {shlex.join([sys.executable, '-c', f'print({login!r})'])}\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert signed() == ("https://models.obs.invalid", "from-the-vault", "east")
    monkeypatch.setenv("AWS_REGION", "west")
    assert signed()[2] == "west"


@pytest.mark.parametrize("variables", [{}, {"AWS_PROFILE": "absent"}, {"AWS_ENDPOINT_URL": "not an address"}], ids=str)
def test_settings_that_cannot_work_are_bad_input(monkeypatch, variables):
    for name, value in {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=r"Cannot use s3://models: .* credentials"):
        ObjectStore("s3://models").require_writable()


@pytest.mark.slow
def test_files_go_and_come_without_the_right_to_list_though_a_fifth_of_the_requests_fail(
    company, tmp_path, monkeypatch
):
    with seaweed(tmp_path / "seaweed", "models") as (variables, _):
        for name, value in (
            variables | {"AWS_ENDPOINT_URL": company.publish("s3", variables["AWS_ENDPOINT_URL"])}
        ).items():
            monkeypatch.setenv(name, value)
        company.failing, store = 0.2, ObjectStore("s3://models/team é")
        store.require_writable()
        assert (store.size_of("absent"), store.read("absent")) == (None, None)
        for number, size in enumerate([0, 1, 1000, 40 << 20] * 3):
            (file := tmp_path / "file").write_bytes(os.urandom(size))
            store.put(file, f"deep/{number}")
            store.get(f"deep/{number}", copy := tmp_path / "copy")
            assert copy.read_bytes() == file.read_bytes()
        assert company.count("s3", "failed") > 5

        company.failing = 1
        for company.faults in ([429], ["dropped"]):
            with pytest.raises(TransientError):
                store.put(file, "never")
        company.faults = [403]  # as Amazon's answers for a missing object, to those who may not list
        assert store.size_of("absent") is None
        company.failing = 0
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
        with pytest.raises(InputError, match="SignatureDoesNotMatch"):
            ObjectStore("s3://models").read("deep/0")
