"""The shipped recipe `directory`: its data, and that its demonstrations show what its agent will meet."""

import json
import re
import runpy
from itertools import combinations

from reprise.artifacts.data.readers.built_in import built_in_rows
from reprise.artifacts.data.readers.staff_directory import DEMONSTRATIONS, HELD_OUT, TRAIN, VALIDATION
from reprise.artifacts.data.tokens.tokenizer import Tokenizer
from reprise.artifacts.files.chat_template import with_chat_template
from reprise.engines.chat.tool_calls import split_tool_calls
from reprise.flows.recipe_files import SHIPPED

AGENT = runpy.run_path(str(SHIPPED / "directory.py"))


def names_in(name):
    return {each for row in built_in_rows(name) for each in people_in(row)[0].split()}


def people_in(row):
    return re.findall(rf"\w+ (?:{'|'.join(row['rooms'])})\b", row["question"])


def test_no_name_is_in_two_sets():
    assert all(one.isdisjoint(other) for one, other in combinations(map(names_in, (TRAIN, VALIDATION, HELD_OUT)), 2))


def test_just_one_surname_of_a_request_finds_its_answer_and_no_full_name_does():
    for row in built_in_rows(TRAIN) + built_in_rows(HELD_OUT):
        results = [AGENT["search"](row["rooms"], word) for word in re.findall(r"\w+", row["question"])]
        assert results.count(f"room {row['answer']}") == 1
        assert {AGENT["search"](row["rooms"], each) for each in people_in(row)} == {"no match"}


def test_demonstrations_have_the_agents_tool_and_only_training_surnames():
    names = names_in(TRAIN)
    for row in built_in_rows(DEMONSTRATIONS):
        assert row["tools"] == [AGENT["SEARCH"]]
        (surname,) = names & set(re.findall(r"\w+", row["messages"][0]["content"]))
        assert json.loads(row["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {"query": surname}


def test_the_template_writes_calls_that_the_endpoint_reads(smollm, tmp_path):
    tokenizer = Tokenizer(with_chat_template(smollm, str(SHIPPED / "directory.jinja"), tmp_path))
    call = {"function": {"name": "search", "arguments": {"query": 'O"Neill é'}}}
    text = tokenizer.render([{"role": "assistant", "tool_calls": [call]}], [AGENT["SEARCH"]])
    _, (found,) = split_tool_calls(text, [AGENT["SEARCH"]])
    assert found["function"] | {"arguments": json.loads(found["function"]["arguments"])} == call["function"]
