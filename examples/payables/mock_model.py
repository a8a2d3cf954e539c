"""A scripted model behind Anthropic's and OpenAI's streaming formats.

Like a real one, it decides from the conversation alone, so it holds no state for a crash to lose.
"""

import json
import re
from collections.abc import Iterator


def decide(request: str, results: dict[str, dict]) -> tuple[str, dict[str, dict]]:
    """What to say, and which tools to call. A call's id is its tool's name, by which `results` are known."""
    if not (named := re.search(r"INV-\d+", request)):
        return "Which invoice is this about? Its number looks like INV-1001.", {}
    about = {"invoice": named[0]}
    if not results:
        return "I will read the invoice.", {"read_invoice": about}
    if "error" in (invoice := results["read_invoice"]):
        return invoice["error"], {}
    if "read_order" not in results:
        return "Now its purchase order.", {"read_order": {"order": invoice["order"]}}
    if invoice["cents"] != results["read_order"]["cents"]:
        outcome = f"{named[0]} is on hold. It does not match {invoice['order']}."
    elif (payment := results.get("pay_invoice")) is None:
        return "They match, so I will pay.", {"pay_invoice": about}
    elif "error" in payment:
        outcome = f"{named[0]} is not paid. {payment['error']}"
    else:
        outcome = f"{named[0]} is paid, by transfer {payment['transfer']}."
    if "email_vendor" not in results:
        return "I will tell the vendor.", {"email_vendor": about | {"body": outcome}}
    return outcome, {}


def anthropic_stream(body: dict) -> Iterator[str]:
    blocks = [block for message in body["messages"][1:] for block in message["content"]]
    results = {each["tool_use_id"]: json.loads(each["content"]) for each in blocks if each["type"] == "tool_result"}
    text, calls = decide(body["messages"][0]["content"], results)

    def event(kind: str, **fields: object) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n"

    usage = {"input_tokens": len(json.dumps(body)) // 4, "output_tokens": 0}
    message = {"id": f"msg_{len(results)}", "type": "message", "role": "assistant", "model": body["model"]}
    yield event("message_start", message=message | {"content": [], "stop_reason": None, "usage": usage})
    content = [({"type": "text", "text": ""}, [{"type": "text_delta", "text": word} for word in _words(text)])]
    for name, arguments in calls.items():
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in _words(json.dumps(arguments))]
        content.append(({"type": "tool_use", "id": name, "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(content):
        yield event("content_block_start", index=index, content_block=block)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    yield event("message_delta", delta=stop, usage={"output_tokens": len(text) // 4})
    yield event("message_stop")


def openai_stream(body: dict) -> Iterator[str]:
    results = {each["tool_call_id"]: json.loads(each["content"]) for each in body["messages"] if each["role"] == "tool"}
    text, calls = decide(body["messages"][1]["content"], results)

    def chunk(finish_reason: str | None = None, **delta: object) -> str:
        head = {"id": f"chatcmpl-{len(results)}", "object": "chat.completion.chunk", "created": 0}
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps(head | {'model': body['model'], 'choices': [choice]})}\n\n"

    yield chunk(role="assistant")
    yield from (chunk(content=word) for word in _words(text))
    for index, (name, arguments) in enumerate(calls.items()):
        yield chunk(
            tool_calls=[{"index": index, "id": name, "type": "function", "function": {"name": name, "arguments": ""}}]
        )
        for part in _words(json.dumps(arguments)):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": part}}])
    yield chunk("tool_calls" if calls else "stop")
    yield "data: [DONE]\n\n"


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*", text)
