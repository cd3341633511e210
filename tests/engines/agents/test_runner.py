"""Agents as functions and commands, in real processes and over HTTP, from a row to its sample."""

import asyncio
import json
import sys
import venv
from contextlib import asynccontextmanager, suppress
from subprocess import PIPE
from types import SimpleNamespace

import psutil
import pytest

from reprise.artifacts.data.tokens.prompts import Prompt
from reprise.artifacts.errors import EngineError, InputError
from reprise.artifacts.files.atomic import write_text
from reprise.artifacts.formats.events import EventLog
from reprise.artifacts.recipe.schema import Recipe
from reprise.artifacts.recipe.sections.pool import Pool
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.recipe.sections.rollout import Rollout
from reprise.engines.agents.runner import running_agent
from reprise.engines.inference.base import Sampling
from reprise.engines.rewards.grader import Grader
from reprise.engines.rollout.dispatcher import FailureCounts
from reprise.engines.rollout.sampler import Sampler
from reprise.tasks.base.user_functions import UserFunctions
from tests.engines.agents.policies import END, Policy, with_template

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
NODE = "Error: No disk\n    at onError (agent.js:1:7)\n\nNode.js v22.1.0"
CLIENT = """
import json, os, subprocess, sys, time, urllib.error, urllib.request

# As a client that is made on import, it keeps what the variables were then.
URL, KEY = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
ASKED = [{"role": "user", "content": "Hi"}]

def post(route="/chat/completions", key=KEY, **body):
    request = urllib.request.Request(URL + route, json.dumps(body).encode(), {"Authorization": f"Bearer {key}"})
    try:
        return urllib.request.urlopen(request).read().decode()
    except urllib.error.HTTPError as error:
        raise RuntimeError(error.read().decode()) from None

def ask(messages=ASKED, **options):
    return json.loads(post(messages=messages, **options))["choices"][0]["message"]["content"]
"""


@pytest.fixture(scope="module")
def tokenizer(smollm, tmp_path_factory):
    return with_template(smollm, tmp_path_factory.mktemp("plain"), "plain")


@pytest.fixture
def sampling(tmp_path, tokenizer):
    """Starts an agent of this source, and gives a function that samples a group for a row."""

    @asynccontextmanager
    async def start(source, *replies, agent=None, **settings):
        (tmp_path / "client.py").write_text(CLIENT)
        (tmp_path / "mine.py").write_text(f"from client import *\n{source}")
        agent = {"directory": str(tmp_path), **(agent or {})}
        agent = agent if "command" in agent else {"function": f"{tmp_path}/mine.py:solve", **agent}
        job = SimpleNamespace(rollout=Rollout(agent=agent, **settings), reward=Reward(name="exact"), pool=Pool())
        events, policy = EventLog(tmp_path / "events.jsonl"), Policy(tokenizer, *(replies or ["7"]))
        options = Sampling(job.rollout.max_new_tokens, 1, (END,))

        async def group(size=1, answer="7", **row):
            messages = json.dumps([{"role": "user", "content": "Of the row"}])
            prompt = Prompt(0, "Of the row", [1], answer, columns=json.dumps(row), messages=messages)
            samples = await Sampler(tokenizer, grader, job.rollout, runner).group(
                policy, 0, prompt, "seed", options, size
            )
            for sample in samples:
                group.failures.note(sample.error, sample.row)
            return samples

        group.policy, group.failures = policy, FailureCounts(job, events)
        async with Grader(job.reward, 60) as grader, running_agent(job, events.warning) as runner:
            yield group

    return start


def run(start, *rows):
    async def one_by_one():
        async with start as group:
            return [sample for row in rows or [{}] for sample in await group(**row)]

    return asyncio.run(one_by_one())


def is_gone(pid):
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).wait(10)
    return not psutil.pid_exists(pid)


def test_the_result_is_the_reward_or_the_response_or_leaves_it_to_the_last_reply(sampling):
    source = "def solve(row):\n    ask()\n    return row['result']"
    results = [0.25, {"reward": 2, "right": False}, None, "8", {"response": "7"}, [1]]
    rows = [{"result": each} for each in results] + [{"result": None, "answer": ""}]
    samples = run(sampling(source), *rows)
    assert [(each.reward, each.right, each.response) for each in samples[:5]] == [
        (0.25, False, "7"),
        (2, False, "7"),
        (1, True, "7"),
        (0, False, "8"),
        (1, True, "7"),
    ]
    assert samples[5].error.startswith("The agent returned [1], not a finite number")
    assert samples[6].error.startswith("The agent returned no reward, and `reward` needs an answer")


def test_an_object_that_is_returned_is_a_number_or_a_failure_and_never_the_response(sampling):
    source = "from decimal import Decimal\ndef solve(row):\n    return ask() and eval(row['result'])"
    results = ["Decimal('0.5')", "{'reward': 1, 'trace': object()}", "object()", "{'response': b'7'}", "float('nan')"]
    samples = run(sampling(source), *({"result": each} for each in results))
    assert [(each.reward, each.response) for each in samples] == [(0.5, "7"), (1, "7"), *[(None, "7")] * 3]
    assert "'bytes'" in samples[3].error


@pytest.mark.parametrize(
    "leave",
    [
        "threading.Timer(0.2, ask).start()",
        "threading.Thread(target=lambda: time.sleep(0.2) or ask(), daemon=True).start()",
        "pool.submit(lambda: time.sleep(0.2) or ask())",
        "asyncio.get_running_loop().create_task(later())",
        "subprocess.Popen(LATE, start_new_session=True)",
        "subprocess.run(['sh', '-c', '\"$@\" &', 'sh', *LATE])",
    ],
)
def test_what_an_episode_leaves_running_puts_no_tokens_into_the_next(sampling, leave):
    source = f"""
import asyncio, concurrent.futures, threading
pool = concurrent.futures.ThreadPoolExecutor()
LATE = [sys.executable, "-c", "from client import *; time.sleep(0.2); ask()"]

async def later():
    await asyncio.sleep(0.2)
    ask()

async def solve(row):
    ask()
    if row["leaves"]:
        {leave}
    else:
        await asyncio.sleep(0.6)
    return os.getpid()
"""
    first, second = run(sampling(source), {"leaves": True}, {"leaves": False})
    assert len(second.logprobs) == 2 and first.reward != second.reward and is_gone(int(first.reward))


def test_an_idle_process_is_used_again_whatever_its_pools_and_socket_timeouts(sampling):
    source = """
import asyncio, socket, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
socket.setdefaulttimeout(0.1)

async def solve():
    socket.setdefaulttimeout(None)
    await asyncio.to_thread(ask)
    await asyncio.sleep(0.3)
    return os.getpid()
"""

    async def with_a_pause():
        async with sampling(source) as group:
            first = await group()
            await asyncio.sleep(0.3)
            return first + await group()

    first, second = asyncio.run(with_a_pause())
    assert first.reward and first.reward == second.reward


def test_an_async_client_that_is_kept_outlasts_no_loop_of_asyncio_run(sampling):
    source = """
import asyncio
client = {}  # as a pool of connections, it belongs to the loop that first used it

async def main():
    await client.setdefault("loop", asyncio.get_running_loop()).run_in_executor(None, ask)

def solve():
    asyncio.run(main())
"""
    assert [each.error for each in run(sampling(source), {}, {})] == [None, None]


def test_a_stages_copy_runs_in_the_place_of_the_original(sampling, tmp_path):
    files = {
        ".env": "SEARCH_TOKEN=from-the-env-file\nOPENAI_API_KEY=the-teams-own",
        "team/__init__.py": "",
        "team/prompt.txt": "Beside the source",
        "team/tools.py": "from pathlib import Path\nPROMPT = Path(__file__).with_name('prompt.txt').read_text()",
        "src/harness.py": CLIENT,  # as if it were installed as editable
        "team/agent.py": """
import os, sys, dotenv
from . import tools
dotenv.load_dotenv()
sys.path.append("src")
import harness

def solve():
    return harness.ask([{"role": "user", "content": f"{tools.PROMPT} {os.environ['SEARCH_TOKEN']}"}])
""",
    }
    for name, text in files.items():
        write_text(tmp_path / "project" / name, text)
    agent = {"function": f"{tmp_path}/project/team/agent.py:solve", "directory": f"{tmp_path}/project"}
    rows = {"path": "rows.jsonl"}
    recipe = Recipe(model={"path": "model"}, data={"train": rows}, eval={"sets": [rows]}, rollout={"agent": agent})
    frozen = UserFunctions(recipe).frozen(tmp_path / "stage").rollout.agent
    (tmp_path / "project/team/tools.py").write_text("half an edit")
    (sample,) = run(sampling("", agent=frozen.model_dump(exclude_defaults=True)))
    assert sample.reward == 1 and json.loads(sample.conversations)[0][0]["content"] == "Beside the source [hidden]"


def test_a_job_that_is_killed_leaves_no_process(tmp_path):
    (tmp_path / "mine.py").write_text("""
import subprocess, time
subprocess.Popen(["sleep", "600"])

def solve():
    print("started")
    time.sleep(600)
""")
    script = """
import asyncio, sys
from reprise.engines.agents.processes import Agent, AgentProcesses

async def main():
    async with AgentProcesses(Agent(function=sys.argv[1]), "http://127.0.0.1:1", 60) as agent, agent.worker() as worker:
        await worker.run({})

asyncio.run(main())
"""
    with psutil.Popen([sys.executable, "-c", script, f"{tmp_path}/mine.py:solve"], stdout=PIPE) as job:
        assert job.stdout.readline() == b"started\n"
        family = job.children(recursive=True)
        job.kill()
    assert len(family) == 4 and all(is_gone(each.pid) for each in family)


def test_episodes_side_by_side_keep_their_own_tokens_and_count_once(sampling, tokenizer):
    source = """
async def solve(messages, base_url, api_key, model):
    assert (base_url, api_key, model) == (URL, KEY, "policy")
    first = ask(messages)
    time.sleep(0.2)
    ask([{"role": "user", "content": f"Again {first}"}], n=2)
    return 1
"""
    samples = run(sampling(source, *"abcd", "z"), {"size": 4})
    assert [(each.error, len(each.sequence_starts), len(each.logprobs)) for each in samples] == [(None, 3, 6)] * 4
    for sample in samples:
        first, again, *_ = json.loads(sample.conversations)
        assert again[0]["content"] == f"Again {first[1]['content']}"
        assert tokenizer.decode(sample.prompt_ids) == "user\nOf the row\nassistant\n"


def test_a_hang_or_a_crash_costs_one_episode_and_leaves_no_process(sampling, tmp_path):
    source = """
def solve(row):
    ask()
    if row["fault"] == "hang":
        open("pid", "w").write(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        eval("9**9**9**9")  # which holds the interpreter's lock
    return eval(row["fault"])
"""
    faults = ["hang", "1 / 0", "os._exit(3)", "sys.exit(2)", "os.kill(os.getpid(), 11)", "1"]
    samples = run(sampling(source, tool_timeout_seconds=3), *({"fault": each} for each in faults))
    assert [each.error and each.error.partition(" (")[0] for each in samples] == [
        "The agent had no turn for 3 s",
        "The agent raised ZeroDivisionError: division by zero",
        "The agent ended its process, or was killed",
        "The agent raised SystemExit: 2",
        "The agent ended its process, or was killed",
        None,
    ]
    assert all(json.loads(each.conversations) for each in samples)
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_the_stage_stops_when_most_episodes_fail_and_says_why(sampling):
    async def fail():
        async with sampling("def solve(row):\n    return ask() and 1 / row['n']") as group:
            samples = [each for n in (0, 1, 0) for each in await group(n=n)]
            group.failures.require_few([each.error for each in samples[:2]])
            group.failures.require_few([each.error for each in samples])

    with pytest.raises(EngineError, match=r"2 of 3 episodes .*`rollout.agent.max_failure_share`.*ZeroDivisionError"):
        asyncio.run(fail())


def test_a_crash_at_a_limit_earns_0_but_a_first_request_that_is_refused_is_a_failure(sampling):
    source = """
def solve(row):
    try:
        for _ in range(9):
            ask([{"role": "user", "content": row["text"]}])
    except RuntimeError:
        if not row.get("goes_on"):
            raise
    return 1
"""
    start = sampling(source, agent={"max_prompt_tokens": 30}, max_new_tokens=5)
    endless, too_long, silent = run(start, {"text": "Hi"}, {"text": "Hi " * 30}, {"text": "Hi " * 30, "goes_on": 1})
    assert (endless.reward, endless.cut_off, len(endless.logprobs)) == (0, True, 5)
    assert too_long.reward is None and "rollout.agent.max_prompt_tokens" in too_long.error
    assert silent.error.startswith(
        "The agent ended without a reply from the policy. Its request was refused: The prompt"
    )


def test_a_command_reads_its_row_and_may_print_its_reward(sampling, tmp_path):
    source = """
row = json.load(sys.stdin)
ask()
open("pid", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
print("Starting")
print(row["prints"], file=sys.stderr if row.get("code") else sys.stdout)
sys.exit(row.get("code"))
"""
    start = sampling(source, agent={"command": f"{sys.executable} mine.py"})
    samples = run(start, {"prints": '{"reward": 0.5}'}, {"prints": "42"}, {"prints": NODE, "code": 3})
    assert [(each.reward, each.error) for each in samples] == [
        (0.5, None),
        (1, None),  # a bare number may be the task's answer, so the last reply is graded
        (None, "The agent ended with code 3: Error: No disk"),
    ]
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_an_agent_has_its_own_python_and_neither_keys_nor_secrets_get_out(sampling, tmp_path, monkeypatch):
    venv.create(tmp_path / "env", symlinks=True)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-the-teams-own-key")
    monkeypatch.setenv("SEARCH_TOKEN", 'a "quoted" secret 123')
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    source = """
def solve():
    import importlib.util
    assert sys.prefix.endswith("env") and not any(map(importlib.util.find_spec, ["pydantic", "session"]))
    assert "teams" not in KEY
    return ask([{"role": "user", "content": os.environ["SEARCH_TOKEN"]}])
"""
    (sample,) = run(sampling(source, agent={"python": f"{tmp_path}/env/bin/python"}))
    assert sample.reward == 1 and "secret 123" not in sample.conversations


@pytest.mark.parametrize(
    ("source", "agent", "problem"),
    [
        ("import no_such_package", {}, "No module named 'no_such_package'.*Set `rollout.agent.python`"),
        ("os.environ['OPENAI_API_KEY'] = 'mine'\ndef solve(): pass", {}, "overwrites OPENAI_API_KEY.*`override`"),
        ("def other(): pass", {}, "has no function `solve`"),
        ("def solve(task): pass", {}, "may take only row, messages, base_url, api_key, model"),
        ("", {"python": "/no/python"}, "Cannot run `/no/python`.*`rollout.agent.python`"),
        ("", {"command": ["./missing.sh"]}, "Cannot run `./missing.sh`.*`rollout.agent.command`"),
    ],
)
def test_an_agent_that_cannot_start_is_refused_with_the_fix(sampling, source, agent, problem):
    with pytest.raises(InputError, match=problem):
        run(sampling(source, agent=agent))


def test_streams_and_anthropics_messages_share_one_session(sampling, tokenizer, tmp_path):
    source = """
def events(text):
    return [json.loads(line[6:]) for line in text.split("\\n") if line.startswith("data: {")]

def solve():
    schema = {"type": "object"}
    tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
    chunks = events(post(messages=ASKED, tools=tools, stream=True, presence_penalty=1))
    (call,) = [call for each in chunks for call in each["choices"][0]["delta"].get("tool_calls", ())]
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    use = {"type": "tool_use", "id": call["id"], "name": "add", "input": json.loads(call["function"]["arguments"])}
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": [{"type": "text", "text": "3"}]}
    messages = [*ASKED, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {"messages": messages, "tools": [{"name": "add", "input_schema": schema}], "stop_sequences": ["!"]}
    counted = json.loads(post("/messages/count_tokens", **body))
    start, _, text, _, end, _ = events(post("/messages", stream=True, max_tokens=99, **body))
    assert start["message"]["usage"]["input_tokens"] == counted["input_tokens"]
    assert end["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": "!"}
    refused = [("/responses", KEY, "chat_completions"), ("/messages", "wrong", "authentication")]
    for route, key, problem in [*refused, ("/messages", KEY, "thread_unsupported_request")]:
        try:
            return post(route, key, thread={"type": "create"}, **body)
        except RuntimeError as error:
            assert problem in str(error)
    return text["delta"]["text"]
"""
    (sample,) = run(sampling(source, CALL, "7! No"))
    assert (sample.error, sample.reward, sample.sequence_starts) == (None, 1, [0])
    assert tokenizer.decode(sample.response_ids) == f"{CALL}\ntool\n3\nassistant\n7!"
    assert "`presence_penalty`, which is ignored" in (tmp_path / "events.jsonl").read_text()


def test_a_client_that_times_out_and_retries_gets_the_reply_that_was_under_way(sampling, tmp_path):
    source = """
def solve():
    import socket
    socket.setdefaulttimeout(0.3)
    try:
        ask()
    except TimeoutError:
        open("gave-up", "w").close()
    socket.setdefaulttimeout(None)
    time.sleep(0.3)
    return ask()
"""

    async def slowly():
        async with sampling(source, "7", "8") as group:
            group.policy.may_go_on.clear()
            running = asyncio.create_task(group())
            while not ((tmp_path / "gave-up").exists() or running.done()):
                await asyncio.wait([running], timeout=0.05)
            group.policy.may_go_on.set()
            return await running, group.policy.sampled

    (sample,), calls = asyncio.run(slowly())
    assert (sample.response, len(sample.logprobs), len(calls)) == ("7", 2, 1)
