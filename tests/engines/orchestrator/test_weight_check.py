import pytest

from reprise.artifacts.errors import EngineError
from reprise.engines.orchestrator.weight_sync import WeightCheck
from reprise.engines.sync.plan import Bucket


def check_of(names, said):
    return WeightCheck([Bucket(dict.fromkeys(names, (4,)), "bfloat16")], said.append)


def test_what_an_engine_repeats_is_followed_and_what_it_transforms_raises_no_alarm():
    said = []
    check = check_of(["divided.weight", "repeated.weight", "transformed.weight", "zeros.bias"], said)

    def require(sent, held):
        check.require("it", object, 2, *(dict(zip(check.parts, each, strict=True)) for each in (sent, held)))

    require([5, 7, 9, 0], [5, 14, 3, 0])
    require([6, 8, 10, 1], [6, 16, 99, 2])
    assert said == ["checksums follow 50.0% of the weights in it"]
    with pytest.raises(EngineError, match=r"the checksum of repeated differs\.$"):
        require([7, 9, 11, 2], [7, 16, 99, 4])


@pytest.mark.parametrize("layers", [1, 11, 200])
def test_any_ten_syncs_in_a_row_check_every_part(layers):
    check = check_of([f"model.layers.{layer}.norm.weight" for layer in range(layers)], [])
    lock = [check.parts_at(version) for version in range(7, 17)]
    assert all(lock) and {part for turn in lock for part in turn} == set(check.parts)
