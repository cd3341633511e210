"""The `anthropic` package: a loop of our own, with and without streaming, and the package's tool runner."""

from anthropic import Anthropic, beta_tool

client = Anthropic()


@beta_tool
def search(query: str) -> str:
    """Finds staff."""
    return "room 7" if query == "King" else "no match"


def last_reply(style, messages, **request):
    if style == "runner":
        return client.beta.messages.tool_runner(messages=messages, tools=[search], **request).until_done()
    while True:
        if style == "stream":
            with client.messages.stream(messages=messages, tools=[search.to_dict()], **request) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(messages=messages, tools=[search.to_dict()], **request)
        if reply.stop_reason != "tool_use":
            return reply
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [
            {"type": "tool_result", "tool_use_id": each.id, "content": search.call(each.input)} for each in calls
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def solve(row, messages, model):
    (block,) = last_reply(row["style"], messages, model=model, max_tokens=64).content
    return float(block.text == "Room 7.")
