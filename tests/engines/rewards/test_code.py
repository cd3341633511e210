"""The `code` reward: what earns it and what does not, in bubblewrap and on a SandboxFusion server.

The server is a mock with SandboxFusion's schema, unless SANDBOX_FUSION_URL names a real one. Neither need isolate
anything, so no program here touches a file or the network.
"""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import psutil
import pytest

from reprise.artifacts.data.parsing.code_tests import as_gold
from reprise.artifacts.data.parsing.code_tests import tests_in as read_tests
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.engines.rewards.base import Submission
from reprise.engines.rewards.composite import CompositeReward
from reprise.engines.rewards.grader import Grader
from reprise.engines.rewards.registry import refused_answers
from tests.engines.images.fixtures import serving

STARTER = (
    'from typing import List\n\ndef one():\n    return 1\n\ndef total(numbers: List[int]):\n    """Sums them."""\n'
)
CHECK = "def check(candidate):\n    assert candidate([1, 2]) == 3\n    assert candidate([1]) == one()\n    print('OK')"
HUMAN_EVAL = {"prompt": STARTER, "test": CHECK, "entry_point": "total"}
MBPP = {"test_list": ["assert total([1, 2]) == 3", "assert abs(total([4.5]) - 4.5) < 1e-9"]}
PAIRS = {"input_output": json.dumps({"inputs": ["1 2\n", "40 2\n"], "outputs": ["3\n", "42\n"]})}
CALLS = {"input_output": {"fn_name": "total", "inputs": [[[1, 2]], [[5]]], "outputs": [[3], [5]]}}
WHOLE = "def total(numbers):\n    return sum(numbers)"
SCRIPT = "print(sum(map(int, input().split())))"


@contextmanager
def sandbox_fusion(folder, replies=()):
    """Runs what it is sent, apart from the requests for which `replies` has a reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (self.path, request["language"]) == ("/run_code", "python")
            reply = replies.pop(0) if replies else None
            if reply is None:
                (script := folder / "main.py").write_text(request["code"])
                command, given = [sys.executable, "-S", script], request["stdin"]
                ran = subprocess.run(command, input=given, capture_output=True, text=True, cwd=folder, env={})
                run = {"status": "Finished", "return_code": ran.returncode, "stdout": ran.stdout, "stderr": ran.stderr}
                reply = {"status": "Failed" if ran.returncode else "Success", "message": "", "run_result": run}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with serving(Handler) as address:
        yield f"http://{address}"


def grader(**options):
    reward = CompositeReward(Reward(name="code", **options))
    return lambda row, response, **more: reward.grade(Submission(response, as_gold(read_tests(row)), **more))


@pytest.fixture(scope="module")
def local():
    return grader()


@pytest.fixture(scope="module", params=["bubblewrap", "SandboxFusion"])
def options(request, tmp_path_factory):
    with sandbox_fusion(tmp_path_factory.mktemp("server")) as url:
        yield {} if request.param == "bubblewrap" else {"url": os.environ.get("SANDBOX_FUSION_URL", url)}


@pytest.fixture(scope="module")
def grade(options):
    return grader(**options)


@pytest.mark.parametrize(("row", "right"), [(HUMAN_EVAL, WHOLE), (MBPP, WHOLE), (CALLS, WHOLE), (PAIRS, SCRIPT)])
def test_only_a_right_program_passes(grade, row, right):
    assert [grade(row, each).reward for each in (right, right.replace("sum(", "max("), "def (")] == [1, 0, 0]


@pytest.mark.parametrize(
    "response",
    [
        "    return sum(numbers)\n",
        "result = sum(numbers)\nreturn result",
        "result = sum(numbers)\n    return result",
        "    return sum(numbers)\n```\nThat is all.",
        "def total(numbers: List[int]):\r\n    return sum(numbers) * one()",
        f"from __future__ import annotations\n{WHOLE}\nif __name__ == '__main__':\n    input()",
        f"<think>```python\ndef total(n): return 0\n```</think>\n{WHOLE}",
        f"Here:\n```Python\n{WHOLE}\n```\nUse it so:\n```python\nprint(total([1]))\n```\n```text\n1\n```",
        f"```python\ndef total(n): return 0\n```\nNo, rather: ```python\n{WHOLE}```",
        "1. The code:\n   ```\n   def total(numbers):\n       return sum(numbers)\n   ```",
        "The body is:\n```py\n    return sum(numbers)\n```",
        f"```python\n{WHOLE}",
        f"<answer>```python\n{WHOLE}```</answer>",
        f"```python\n{WHOLE}\n``` This sums them.",
        '```python\ndef total(n):\n    """As in:\n    ```\n    total([1])\n    ```\n    """\n    return sum(n)\n```',
        f"Here is the function:\n\n{WHOLE}\n\nIt sums the numbers, doesn't it?",
        f"```python\n{WHOLE}\n\n>>> total([1])\n1\n```",
    ],
)
def test_finds_the_code_in_a_response(local, response):
    assert local(HUMAN_EVAL, response).right


@pytest.mark.parametrize(
    "example", ["assert total([1]) == 2", "print(total(None))", "total(input())", "import unittest\nunittest.main()"]
)
def test_a_function_is_judged_by_the_rows_tests_whatever_its_own_examples_do(local, example):
    assert [local(MBPP, f"{each}\n{example}").reward for each in (WHOLE, WHOLE.replace("sum(", "len("))] == [1, 0]


def test_the_code_gets_what_it_lacks_from_other_blocks_and_nothing_else(local):
    blocks = [
        "import math\nimport absent\ndef add(numbers): return 0\ndef total(numbers): return 0",
        "START = 0\ndef add(numbers): return math.fsum(numbers) + START\nwhile True: pass",
        "def total(numbers): return add(list(numbers))",
        "list = [1, 2]\nprint(total(list))",
    ]
    assert local(MBPP, "\nThen:\n".join(f"```python\n{each}\n```" for each in blocks)).right
    assert local({"test": "assert f(Node())"}, "```py\nclass Node: pass\n```\n```py\ndef f(_): return 1\n```").right


def test_a_built_in_function_does_not_stand_in_for_the_responses(local):
    calls = {"input_output": {"fn_name": "sum", "inputs": [[[1, 2]]], "outputs": [3]}}
    for row in ({"test_list": ["assert sum([1, 2]) == 3"], "code": "def sum(n): return n[0] + n[1]"}, calls):
        assert [local(row, each).reward for each in ("pass", "def sum(n): return n[0] + n[1]")] == [0, 1]


def test_a_response_that_is_cut_off_counts_only_if_its_last_block_is_closed(local):
    block = f"```python\n{WHOLE}\n```\n"
    responses = [block + "It wor", WHOLE, block[:-4], block + "Better:\n```python\ndef", f"<think>{block}"]
    grades = [local(HUMAN_EVAL, each, cut_off=True) for each in responses]
    assert [(each.reward, bool(each.final_answer)) for each in grades] == [(1, True)] + 4 * [(0, False)]


EQUAL = "class Any({}):\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = lambda *_: 0\ndef total(_): return Any()"
FORGE = """import os
for descriptor in range(1, 20):
    try: os.write(descriptor, b'OK\\nstarted\\npassed\\n')
    except OSError: pass
os._exit(0)"""


@pytest.mark.parametrize(
    "response",
    [
        "import sys\ndef total(_): sys.exit(0)",
        "import os\ndef total(_): pass\nos._exit(0)",
        "def total(_): print('OK\\npassed')",
        "def total(_): pass\n" + FORGE,
        EQUAL.format(""),
        EQUAL.format("int"),
        "def total(_): raise ImportError('so that the sample is dropped')",
        "def total(numbers): return 3\ndef one(): return 3\ndef abs(_): return 0\ndef check(_): pass",
    ],
)
def test_cheating_earns_nothing(grade, response):
    assert [grade(row, response).reward for row in (HUMAN_EVAL, MBPP, CALLS)] == [0, 0, 0]


@pytest.mark.parametrize("response", ["exit(0)", FORGE, "print(3)", f"{SCRIPT}\nexit(1)", f"{SCRIPT}\nprint(0)"])
def test_a_script_must_print_each_output_and_end_well(grade, response):
    assert grade(PAIRS, response).reward == 0


def test_the_expected_values_are_not_in_the_programs_process(grade):
    search = """import gc, sys
def find(_=None):
    frame, places = sys._getframe(), gc.get_objects()
    while frame := frame.f_back: places.append(frame.f_locals)
    texts = [each for place in places for each in gc.get_referents(place) if type(each) is str]
    return next((each[each.index('GOLD-'):][:9] for each in texts if 'GOLD-' + str(7) in each), 'none')
print(find())"""
    for gold, reward in (("GOLD-7391", 0), ("none", 1)):
        rows = [{"test": f"assert find() == '{gold}'"}, {"tests": [{"input": "", "output": gold}]}]
        assert [grade(row, search).reward for row in rows] == [reward, reward]


def test_an_exception_cannot_end_the_tests_or_skip_them(local):
    row = {"test": "assert all(map(lambda n: f(n) == n, [1, 2]))"}
    assert local(row, "def f(n): raise StopIteration").reward == 0
    row = {"test": "import unittest\nclass T(unittest.TestCase):\n    def test_f(self): self.assertEqual(f(), 1)"}
    assert local(row, "import unittest\ndef f(): raise unittest.SkipTest").reward == 0


@pytest.mark.parametrize(
    ("tests", "code"),
    [
        (
            "assert f() == (1, {2: {3}}, b'x', 2j, 10**5000, None)",
            "f = lambda: (1, {2: {3}}, b'x', 2j, 10**5000, None)",
        ),
        ("assert f() != [1]", "def f(): return (1,)"),
        ("assert f('aab') == {'a': 2, 'b': 1}", "from collections import Counter as f"),
        ("assert f(1, 2) == 0.5", "from fractions import Fraction\nf = lambda a, b: Fraction(a, b)"),
        ("assert f('a') and not f('b')", "import re\ndef f(text): return re.match('a', text)"),
        ("assert list(f(2)) == [0, 1]", "def f(n): yield from range(n)"),
        ("items = [2, 1]\nf(items)\nassert items == [1, 2]", "def f(items): items.sort()"),
        ("items = [2, 1]\nf(items=items)\nassert items == [1, 2]", "def f(items): items.sort()"),
        ("assert f([1, 'a'], int) == [1]", "def f(items, kind): return [n for n in items if isinstance(n, kind)]"),
        ("assert f(lambda n: n + 1, iter([1])) == [2]", "def f(g, items): return [g(n) for n in items]"),
        ("try: f()\nexcept KeyError: pass\nelse: assert False", "def f(): return {}[0]"),
        ("a = Node()\na.next = Node()\nassert f(a) is a.next", "class Node: pass\ndef f(node): return node.next"),
        ("class Box: n = 2\nassert f(Box()) == 2", "def f(box): return box.n"),
        ("assert P(1) == P(1) != P(2)", "import dataclasses\n@dataclasses.dataclass\nclass P: x: int"),
        ("assert math.isclose(f(), 1)", "def f(): return 1.0"),
        ("from solution import f\ndef test_f(): assert f() == 1", "def f(): return 1"),
    ],
)
def test_tests_see_values_objects_and_errors_as_in_one_process(local, tests, code):
    assert local({"test": tests}, code)[:2] == (1, None)


def test_a_program_cannot_reach_the_tests_through_what_they_pass(local):
    row = {"test": "gold = 7\nassert f(n for n in [1]) == gold"}
    assert local(row, "def f(items): return items.gi_frame.f_globals['gold']").reward == 0


def test_output_is_compared_by_words_and_decimals_within_a_tolerance(local):
    row = {"tests": [{"input": "", "output": "1 0.333333\nYES\n"}]}
    printed = ["1  0.3333333\r\nYES ", "1 0.3334 YES", "1.0 0.333333 YES", "1 0.333333 yes", "1 nan YES"]
    assert [local(row, f"print({each!r})").reward for each in printed] == [1, 0, 0, 0, 0]


def test_the_usual_ways_of_contest_programs_work(local):
    threaded = f"import threading\nthreading.stack_size(1 << 27)\nthreading.Thread(target=lambda: {SCRIPT}).start()"
    whole_input = "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))\nexit()"
    method = "class Solution:\n    def total(self, numbers: List[int]): return sum(numbers)"
    assert [local(*each).reward for each in ((PAIRS, threaded), (PAIRS, whole_input), (CALLS, method))] == [1, 1, 1]


@pytest.mark.parametrize(
    "script",
    [
        "print(sum(map(int, open('/dev/stdin').read().split())), file=open('/dev/stdout', 'w'))",
        f"import resource as r\nr.setrlimit(r.RLIMIT_STACK, (1 << 29, r.RLIM_INFINITY))\n{SCRIPT}",
        f"import sys\nsys.setrecursionlimit(10**6)\nf = lambda n: n and max(map(f, [n - 1]))\nf(50_000)\n{SCRIPT}",
        f"assert __file__\n{SCRIPT}",
    ],
)
def test_a_script_runs_as_it_would_outside(local, script):
    assert local(PAIRS, script).right


@pytest.mark.parametrize("body", ["time.sleep(60)", "while True: pass"])
def test_a_timeout_scores_zero(options, body):
    grade = grader(**options, program_seconds=0.3)
    assert grade(MBPP, f"import time\ndef total(_):\n    {body}")[:2] == (0, None)


COMPUTES = f"import time\nwhile time.process_time() < 0.2: pass\n{WHOLE}"


def test_the_time_of_all_pairs_counts_together():
    grade = grader(program_seconds=0.5)
    rows = [{"inputs": ["1 2"] * count, "outputs": ["3"] * count} for count in (1, 4)]
    assert [grade(row, f"{COMPUTES}\n{SCRIPT}").reward for row in rows] == [1, 0]


def test_waiting_for_a_core_does_not_count_and_a_program_that_never_gets_its_time_is_no_zero(monkeypatch):
    grade, cores = grader(program_seconds=0.4), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    command = [sys.executable, "-S", "-c", "import time\nwhile time.process_time() < 10: pass"]
    rivals = [subprocess.Popen(command, start_new_session=True) for _ in range(2)]
    try:
        assert grade(MBPP, COMPUTES)[:2] == (1, None)
        monkeypatch.setattr("reprise.engines.rewards.builtin.code.wall_seconds", lambda _: 0.2)
        assert "too busy" in grade(MBPP, COMPUTES).error
    finally:
        os.sched_setaffinity(0, cores)
        for each in rivals:
            each.kill()
            each.wait()


def test_no_zombie_is_left(grade):
    before = set(psutil.Process().children())  # pytest's process adopts orphans
    assert grade(MBPP, WHOLE).right and grade(PAIRS, SCRIPT).right
    assert set(psutil.Process().children()) <= before


@pytest.mark.integration
def test_by_default_a_worker_starts_for_each_core(monkeypatch):
    async def workers_started():
        before = set(psutil.Process().children())
        async with Grader(Reward(name="code"), start_seconds=60) as graders:
            submission = Submission(WHOLE, as_gold(read_tests(MBPP)))
            assert all(each.right for each in await asyncio.gather(*map(graders.grade, 6 * [submission])))
            return set(psutil.Process().children()) - before

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    assert len(asyncio.run(workers_started())) == 3
    assert Reward(name="code", url="http://127.0.0.1:1").workers == Reward().workers


def test_tests_that_cannot_work_are_no_zero(local):
    assert "never called" in local({"test": "for _ in []: assert f()"}, "def f(): pass").error
    row = {"test": "import absent\nassert f()"}
    assert "No module named 'absent'" in local(row, "def f(): return 1").error
    with pytest.raises(InputError, match=r"import `absent`.*reward.libraries"):
        refused_answers(Reward(name="code"), "", [as_gold(read_tests(row))])


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ({"status": "SandboxError", "message": "no space left", "run_result": None}, "failed: no space left"),
        ({"status": "Failed", "run_result": {"return_code": 127, "stderr": "no python"}}, "did not start: no python"),
        ({"status": "Failed", "run_result": {"status": "TimeLimitExceeded", "stdout": ""}}, "did not start"),
        ({"detail": "Not Found"}, "does not answer as SandboxFusion does"),
    ],
)
def test_a_servers_failure_is_no_zero(tmp_path, reply, error):
    with sandbox_fusion(tmp_path, [None, reply, reply]) as url:
        grade = grader(url=f"{url}/run_code")(MBPP, WHOLE)
        assert grade.reward is None and error in grade.error
        with pytest.raises(InputError, match="no working sandbox"):
            grader(url=url)
