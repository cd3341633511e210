"""Who else can read a workspace."""

import stat

import pytest

from reprise.artifacts.store.workspace import HOME_VARIABLE, Workspace
from tests.released.workspaces import ARCHIVES, unpack


@pytest.fixture
def opened(monkeypatch):
    def open_workspace(root):
        monkeypatch.setenv(HOME_VARIABLE, str(root))
        return Workspace.from_environment()

    return open_workspace


def mode_of(folder):
    return stat.S_IMODE(folder.stat().st_mode)


def test_a_new_one_is_its_owners_alone(opened, tmp_path):
    assert mode_of(opened(tmp_path / "new").root) == 0o700


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_that_of_an_earlier_release_is_closed_with_what_it_links_to(opened, tmp_path, archive):
    root = unpack(archive, tmp_path).root
    for name in ("services", "images"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
        (root / name).symlink_to(tmp_path / name)
    root.chmod(0o775)
    runs, warnings = opened(root).all_runs()
    assert runs and not warnings
    assert [mode_of(each) for each in (root, tmp_path / "services", tmp_path / "images")] == [0o700, 0o700, 0o755]


@pytest.mark.parametrize(("mode", "others"), [(0o1777, []), (0o755, ["models"])], ids=["as /tmp", "a team's volume"])
def test_in_a_folder_that_is_not_ours_alone_only_our_own_are_closed(opened, tmp_path, mode, others):
    for name in ("runs", *others):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
    tmp_path.chmod(mode)
    workspace = opened(tmp_path)
    assert [mode_of(each) for each in (tmp_path, *map(tmp_path.joinpath, others))] == [mode, *[0o755] * len(others)]
    ours = {each for each in vars(workspace).values() if getattr(each, "parent", None) == tmp_path}
    holding_data = ours - {workspace.images, workspace.code, workspace.registry_lock}
    assert workspace.runs in holding_data and {mode_of(each) for each in holding_data} == {0o700}


@pytest.mark.parametrize(("before", "after"), [(0o2775, 0o2770), (0o2755, 0o2700), (0o777, 0o700)], ids=oct)
def test_only_a_group_that_it_was_given_to_keeps_it(opened, tmp_path, before, after):
    tmp_path.chmod(before)
    assert mode_of(opened(tmp_path).root) == after
