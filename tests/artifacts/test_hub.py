"""Models and data from a hub that is large, unreliable or down."""

import huggingface_hub
import pytest
from huggingface_hub import constants

from reprise.artifacts.data.readers.hub import HubDataset
from reprise.artifacts.errors import InputError, TransientError
from reprise.artifacts.files.model_files import locate_model, require_on_hub
from tests.hub import COMMIT, PAGE, hub

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


@pytest.fixture
def repository(company, tmp_path, monkeypatch):
    (folder := tmp_path / "repository").mkdir()
    for name in FILES:
        (folder / name).write_text(f'{{"name": "{name}"}}')
    with hub({"team/one": folder}) as address:
        url = company.publish("hub", address)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        own = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_ASSETS_CACHE": str(tmp_path / "assets")}
        for name, value in {"HUGGINGFACE_CO_URL_TEMPLATE": template, "ENDPOINT": url, **own}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "of-the-test")
        huggingface_hub.close_session()  # it has read the proxy's variables
        yield folder
        huggingface_hub.close_session()


def test_every_file_of_a_large_repository_is_listed(repository):
    for number in range(2 * PAGE + 5):
        (repository / f"part-{number:05}.jsonl").touch()
    assert sorted(HubDataset("team/one", None).files) == sorted(file.name for file in repository.iterdir())


def test_a_model_and_data_arrive_whole_though_a_fifth_of_the_requests_fail(company, repository):
    company.failing = 0.2
    for number in range(20):
        (repository / f"part-{number}.jsonl").write_text(str(number))
    assert sorted(file.name for file in locate_model("team/one").iterdir()) == sorted(FILES)
    dataset = HubDataset("team/one", None)
    folder = dataset.download(dataset.files)
    assert all((folder / file.name).read_text() == file.read_text() for file in repository.iterdir())
    assert company.count("hub", "failed") > 5


@pytest.mark.parametrize("fault", ["dropped", 503])
def test_an_outage_is_no_bad_input_and_a_whole_download_outlasts_it(company, repository, fault):
    locate_model("team/one", config_only=True)
    company.failing, company.faults = 1, [fault]
    with pytest.raises(TransientError):  # though the cache has a folder for it
        locate_model(f"team/one@{COMMIT}")
    company.failing = 0
    folder = locate_model(f"team/one@{COMMIT}")
    company.failing = 1
    assert locate_model(f"team/one@{COMMIT}") == folder


def test_a_model_that_the_hub_refuses_is_bad_input_even_if_the_cache_has_it(company, repository):
    locate_model("team/one")
    require_on_hub("team/one")
    company.failing, company.faults = 1, [403]
    with pytest.raises(InputError, match=r"HTTP 403.*HF_TOKEN"):
        require_on_hub("team/one")
