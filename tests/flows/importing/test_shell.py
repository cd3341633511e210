"""The reader of scripts, against bash itself."""

import random
import shutil
import subprocess

import pytest

from reprise.artifacts.errors import InputError
from reprise.flows.importing.shell.gaps import origins
from reprise.flows.importing.shell.reader import Reader

BASH = shutil.which("bash")
SCRIPTS = {
    "arrays": """
        A=( --x 1  # it's a comment
            # --y 2
            --z "a b" 'c $d' k=[1,2] +e.f=$HOME/g ""
        )
        A+=(--late); B=(); A[1]=one
        show ${A[@]} "${A[@]}" "${A[*]}" "${B[@]}" ${#A[@]} $A ${A[2]} "${A[@]:2:2}" ${A[-1]} "x${A[@]}y"
    """,
    "defaults": """
        E=; N=${N:-4}; : "${M:=7}"; export P=${Q:-${N}x} R="a  b"
        show $N $M $P ${E-no} ${E:-yes} ${N:+--n "$R"} ${U:+--u} "${U:-}" $R "$R" ${U:-"c d" e} ${N:?} ${#R}
    """,
    "edits": """
        F=/a/b.c/Model-4B.tar.gz
        show ${F##*/} ${F#*/} ${F%.*} ${F%%.*} ${F/a/x} ${F//./_} ${F,,} ${F^^} ${F:3:3} ${F: -2}
    """,
    "lines": """show a \\\n  b\\\nc '{"k": [1, 2]}'\\\n d=\\"e\\" "f\\\ng" """
    """h#i "\\$j \\k" \\\n\nshow next # \\\nshow last""",
    "arithmetic": """
        a=3; b=$((a * 1024)); c=$(((a + b) * 2))
        show $b $c $((-7 / 2)) $((-7 % 2)) $((2 ** 10)) $(( $a > 2 ? 5 : 6 )) $[a+1] $((!a || a == 3))
        show $(seq 3) $(seq 2 4) $(seq 16 8 40) "$(seq 2)"
    """,
    "conditions": """
        K=big; N=2
        if [ "$K" = small ]; then X=1; elif [[ $K == b* && $N -gt 1 ]]; then X=2; else X=3; fi
        [ -z "$U" ] && Y=unset || Y=set
        if ! [ -n "${U:-}" ] && { [ $N -eq 3 ] || (( N < 3 )); }; then Z=yes; fi
        case "$K" in tiny|small) C=1;; b?g) C=2;; *) C=3;; esac
        if [ $N = 1 ]; then W=1; elif [ $N = 3 ]; then W=3; else W=other; fi
        show $X $Y $Z $C $W
    """,
    "functions and loops": """
        add() { A+=("--$1" "$2"); if [ $# -gt 2 ]; then return; fi; shift; A+=("$@"); }
        add a 1; add b 2 3
        for each in x "y z" stop w; do [ "$each" = stop ] && break; A+=("$each"); done
        (A=()); V=outer; V=inner show "${A[@]}" $V "$@"
        eval "show $V"
    """,
    "sources": """
        HERE="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" &>/dev/null && pwd)"
        BASE=5 source "$HERE/models/../models/small.sh"
        . `dirname $0`/models/small.sh
        show "${MODEL[@]}" $(basename "$0" .sh) 2>&1
    """,
    "variables of a sourced file": """
        BASE=5 source models/small.sh
        show "${MODEL[@]}" "${BASE:-gone}"
    """,
}


def read(folder, text, **given):
    (folder / "models").mkdir(exist_ok=True)
    (folder / "models/small.sh").write_text('MODEL=(--base "${BASE:-1}" $(basename ${BASH_SOURCE[0]}))')
    (folder / "run.sh").write_text(text)
    reader = Reader(given, folder)
    reader.read(folder / "run.sh")
    return reader


def shown(reader):
    return [command.words[1:] for command in reader.commands if command.words[0] == "show"]


def require_as_in_bash(folder, text):
    ours = shown(read(folder, text, HOME="/home/someone"))
    start = """set -f; show() { for _word in "$@"; do printf '%s\\0' "$_word"; done; printf '\\1'; }; source "$0" """
    variables = {"HOME": "/home/someone", "PATH": "/usr/bin:/bin"}
    ended = subprocess.run([BASH, "-c", start, folder / "run.sh"], cwd=folder, env=variables, capture_output=True)
    assert not ended.stderr
    assert ours
    assert ours == [call.split("\0")[:-1] for call in ended.stdout.decode().split("\1")[:-1]]


@pytest.mark.skipif(not BASH, reason="needs bash")
@pytest.mark.parametrize("name", SCRIPTS)
def test_arguments_are_those_that_bash_passes(tmp_path, name):
    require_as_in_bash(tmp_path, SCRIPTS[name])


@pytest.mark.skipif(not BASH, reason="needs bash")
def test_random_words_are_those_that_bash_passes(tmp_path):
    pieces = ["a", "=", "k.l", "[1,2]", "/", '""', "''", "'$S'", '"$S"', "${S}", "${E}", '"$E"', "${A[@]}", '"${A[@]}"']
    pieces += [
        '"${A[*]}"',
        '"${N[@]}"',
        "${U:-x y}",
        '"${U:-x y}"',
        '${S:+"p q"}',
        "${U:+z}",
        "\\ ",
        "$((1+2))",
        " ",
        " ",
    ]
    rng = random.Random(0)
    lines = [f"show x{''.join(rng.choices(pieces, k=6))} end" for _ in range(300)]
    require_as_in_bash(tmp_path, "\n".join(['S=" s  t "; E=; A=(1 "2 3" ""); N=()', *lines]))


def test_nothing_is_run_and_the_environment_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setenv("SIZE", "9")
    reader = read(tmp_path, "touch a; echo x > b; N=$(touch c); eval 'touch d'; show ${SIZE:-2} $N `touch e`")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["models", "run.sh"]
    assert shown(reader)[0][0] == "2"
    assert origins(*shown(reader)[0]) == ["$N, from $(touch ...)", "$(touch ...)"]


def test_a_condition_that_cannot_be_decided_leaves_only_what_it_changes_open(tmp_path):
    script = """
        KIND=${KIND:-$(probe)}; A=(--a 1); SAME=1
        case $KIND in x) N=8; SAME=1;; y) N=16; A+=(--b);; *) exit 1;; esac
        show $SAME $N "${A[@]}"
    """
    ((same, number, *array),) = shown(read(tmp_path, script))
    assert (same, array[:2]) == ("1", ["--a", "1"])
    assert origins(number) == ["$N, which depends on $KIND near line 3"]
    assert array[2].startswith("--b") and origins(array[2])
    assert shown(read(tmp_path, script, KIND="y")) == [["1", "16", "--a", "1", "--b"]]


@pytest.mark.parametrize("command", ["printf -v N %d 3", "let N+=1", "read -r N"])
def test_a_variable_that_a_command_sets_is_not_known(tmp_path, command):
    assert origins(*shown(read(tmp_path, f"N=1; {command}; show ${{N:-2}}"))[0])


def test_a_given_variable_stands_in_for_a_commands_output(tmp_path):
    assert shown(read(tmp_path, "N=$(probe | wc -l); M=1; show $((N * 2)) $M", N="4", M="5")) == [["8", "1"]]


def test_a_sourced_file_that_cannot_be_read_is_named_and_passed_over(tmp_path):
    (tmp_path / "vendor.sh").write_text('A=1\nB=(--x "open\n')
    reader = read(tmp_path, "source vendor.sh; show on")
    assert shown(reader) == [["on"]]
    assert reader.notes[0].startswith("vendor.sh, line")


@pytest.mark.parametrize(
    ("script", "message"),
    [('A=1\nB=(--x "open\nshow', r"run.sh, line \d: this cannot be read"), ("source run.sh", "calls itself")],
)
def test_a_script_that_cannot_be_followed_is_refused(tmp_path, script, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, script)
