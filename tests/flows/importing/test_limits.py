"""Scripts of a few lines that ask for any amount of memory or time."""

import subprocess

import pytest

from reprise.artifacts.errors import InputError
from reprise.flows.importing.shell import expansion
from reprise.flows.importing.shell.reader import Reader

QUADRUPLING = 'A=xxxx\nfor i in $(seq 40); do A="$A$A$A$A"; done\n'
GROWING = {
    "a variable": QUADRUPLING,
    "line by line": "A=x\n" + "A=$A$A$A$A\n" * 40,
    "an array": 'A=("" "")\nfor i in $(seq 40); do A+=("${A[@]}" "${A[@]}"); done',
    "a replacement": "A=xxxx\nfor i in $(seq 40); do A=${A//x/$A}; done",
    "arguments": 'f() { f "$@" "$@" "$@" "$@"; }; f x',
    "in a command's output": f"B=$({QUADRUPLING})",
    "in a file that it reads": "source other.sh",
    "eval": "A='B=1;'\nfor i in $(seq 40); do A=$A$A; eval \"$A\"; done",
    "counting": "for i in $(seq 9999); do A=$(seq 9999); done",
    "a cut": "A=x\nfor i in $(seq 15); do A=$A$A; done\nfor i in $(seq 99); do B=${A##y*}; done",
}


def read(tmp_path, script):
    (tmp_path / "run.sh").write_text(script)
    (reader := Reader({}, tmp_path)).read(tmp_path / "run.sh")
    return reader


@pytest.mark.parametrize("script", GROWING.values(), ids=GROWING)
def test_a_script_that_keeps_growing_is_refused(tmp_path, monkeypatch, script):
    monkeypatch.setattr(expansion, "_MOST_CHARACTERS", 50_000)
    (tmp_path / "other.sh").write_text(QUADRUPLING)
    with pytest.raises(InputError, match=r"\.sh, line \d+: the script expands to more than"):
        read(tmp_path, script)


def test_a_large_file_is_not_read(tmp_path):
    with pytest.raises(InputError, match="a script may have 1,000,000"):
        read(tmp_path, "# padding\n" * 110_000)


def test_a_number_that_is_squared_again_and_again_wraps_as_in_bash(tmp_path):
    script = "N=3; for i in $(seq 40); do N=$((N * N)); done; show $N $((2 ** 63))"
    expected = subprocess.check_output(["bash", "-c", script.replace("show", "echo")], text=True).split()
    assert read(tmp_path, script).commands[0].words[1:] == expected
