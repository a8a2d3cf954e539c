"""What the model SDKs return and take, generated from their own types and built by their own clients."""

import json
import os

import anthropic
import httpx2
import openai
import pydantic
import pytest
from anthropic.types import Message, MessageParam, ParsedMessage
from anthropic.types.beta import BetaMessage, BetaMessageParam
from anthropic.types.message_create_params import MessageCreateParams
from openai.types.chat import ChatCompletion, ChatCompletionChunk, ChatCompletionMessageParam, ParsedChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses import Response, ResponseInputItemParam, ResponseOutputItem
from openai.types.responses.response_create_params import ResponseCreateParams

import surefoot
from surefoot import Invalid
from surefoot.core import codec
from surefoot.core.values import Values
from tests.support.samples import Wire, portrait

LIMIT = 2**24
SEEDS = range(int(os.environ.get("SAMPLES", 12)))
ASK = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
USAGE = {"input_tokens": 1, "output_tokens": 1}
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": USAGE}


def client(kind, answer):
    """`answer` gives the body for each request, as JSON or as an event stream."""

    def respond(request):
        body = answer(request)
        sent = {"text": body} if isinstance(body, str) else {"json": body}
        return httpx2.Response(200, headers={"request-id": "r1", "x-request-id": "r1"}, **sent)

    transport = httpx2.Client(transport=httpx2.MockTransport(respond))
    return kind(api_key="none", base_url="http://mock.invalid", max_retries=0, http_client=transport)


def through(value, annotation, values):
    return values.decode(values.encode_as(value, annotation, "the sample", LIMIT), annotation)


@pytest.mark.parametrize(
    ("sdk", "annotation"),
    [
        (anthropic.Anthropic, Message),
        (anthropic.Anthropic, BetaMessage),
        (anthropic.Anthropic, list[anthropic.types.RawMessageStreamEvent]),
        (openai.OpenAI, ChatCompletion),
        (openai.OpenAI, ChatCompletionChunk),
        (openai.OpenAI, Response),
        (openai.OpenAI, list[ResponseOutputItem]),
    ],
    ids=lambda each: getattr(each, "__name__", None),
)
def test_every_reply_comes_back_whole(sdk, annotation, caplog):
    values, bodies = Values(), (Wire(seed).of(annotation) for seed in SEEDS)
    server = client(sdk, lambda request: next(bodies))
    for seed in SEEDS:
        reply = server.get("/", cast_to=annotation)
        assert portrait(through(reply, annotation, values)) == portrait(reply), seed
        assert not caplog.text, seed


@pytest.mark.parametrize(
    "annotation",
    [
        list[MessageParam],
        list[BetaMessageParam],
        MessageCreateParams,
        list[ChatCompletionMessageParam],
        CompletionCreateParams,
        list[ResponseInputItemParam],
        ResponseCreateParams,
    ],
    ids=range(7),
)
def test_every_request_comes_back_whole(annotation, caplog):
    values = Values()
    for seed in SEEDS:
        request = Wire(seed).of(annotation)
        assert portrait(through(request, annotation, values)) == portrait(request), seed
    assert not caplog.text


def test_a_streamed_reply_is_asked_for_once_and_can_be_sent_back(app, caplog):
    blocks = [{"type": "text", "text": "hi"}, {"type": "tool_use", "id": "t", "name": "f", "input": {}}]
    events = [("message_start", {"message": MESSAGE | {"usage": USAGE | {"service_tier": "new"}}})]
    for index, block in enumerate(blocks):
        events += [("content_block_start", {"index": index, "content_block": block})]
        events += [("content_block_stop", {"index": index})]
    stream = "".join(f"event: {name}\ndata: {json.dumps({'type': name} | data)}\n\n" for name, data in events)
    requests, live = [], []
    claude = client(anthropic.Anthropic, lambda request: requests.append(json.loads(request.content)) or stream)

    @app.step(retries=2)
    def think(messages: list[MessageParam]) -> Message:
        with claude.messages.stream(model="m", max_tokens=9, messages=messages) as reply:
            live.append(reply.get_final_message())
        return live[-1]

    @app.workflow
    def chat(messages: list[MessageParam]) -> list[MessageParam]:
        reply = think(messages)
        assert isinstance(reply, ParsedMessage) and reply.to_dict(warnings=False) == live[0].to_dict(warnings=False)
        messages.append({"role": "assistant", "content": reply.content})
        think(messages)
        return messages

    said = chat.run("id", ASK["messages"])[1]["content"]
    assert len(requests) == 2 and requests[1]["messages"][1]["content"] == blocks
    assert (said[0].text, said[1].name) == ("hi", "f") and not caplog.text


class Verdict(pydantic.BaseModel):
    refund: bool


def test_parsed_output_comes_back_as_its_class(caplog):
    text, values = '{"refund": true}', Values()
    claude = client(anthropic.Anthropic, lambda request: MESSAGE | {"content": [{"type": "text", "text": text}]})
    reply = claude.messages.parse(max_tokens=9, output_format=Verdict, **ASK)
    assert through(reply, ParsedMessage[Verdict], values).parsed_output == Verdict(refund=True)
    choice = {"index": 0, "finish_reason": "eos", "message": {"role": "assistant", "content": text}}
    gpt = client(openai.OpenAI, lambda request: {"id": "c", "created": 1, "model": "m", "choices": [choice]})
    reply = gpt.chat.completions.parse(response_format=Verdict, **ASK)
    back = through(reply, ParsedChatCompletion[Verdict], values)
    assert back.choices[0].message.parsed == Verdict(refund=True) and not caplog.text
    through(reply, ChatCompletion, values)
    assert "a Verdict comes back as a dict" in caplog.text


def test_a_reply_in_a_programs_own_model_is_lenient_and_the_model_is_not():
    class Turn(pydantic.BaseModel):
        n: pydantic.PositiveInt
        reply: Message

    reply = client(anthropic.Anthropic, lambda request: MESSAGE | {"stop_reason": "new"}).get("/", cast_to=Message)
    back = through(Turn(n=1, reply=reply), Turn, Values()).reply
    assert (back.stop_reason, back._request_id) == ("new", "r1")
    for value, annotation in [(Turn.model_construct(n=0, reply=reply), Turn), ({"a": 1}, Message), (reply, Response)]:
        with pytest.raises(Invalid, match="does not fit"):
            through(value, annotation, Values())


def test_a_reply_stored_by_an_older_client_is_read_and_keeps_its_fingerprint():
    form = {"type": "json_schema", "name": "n", "schema": {"type": "object"}}
    body = {"id": "r", "object": "response", "created_at": 1.0, "model": "m", "output": [], "text": {"format": form}}
    values, reply = Values(), client(openai.OpenAI, lambda request: body).get("/", cast_to=Response)
    assert Response.model_fields["tools"].is_required()  # as if it had been added since
    older = codec.encode(
        body | {"text": {"format": {"type": "json_schema", "name": "n", "schema_": form["schema"]}}}, ""
    )
    back = values.decode(older, Response)
    assert back.text.format.schema_ == form["schema"] and back.tools is None
    assert len({values.encode(each, "it", LIMIT, canonical=True) for each in (reply, back, body)}) == 1


def test_a_stripe_object_needs_a_codec_before_any_money_moves(app):
    import stripe

    sent = []

    @app.effect
    def pay() -> stripe.Transfer:
        sent.append(stripe.Transfer.construct_from({"id": "tr_1", "object": "transfer", "metadata": {"a": "b"}}, "key"))
        return sent[-1]

    with pytest.raises(surefoot.Invalid, match=r"app\.codec\(Transfer"):
        pay.once("id")
    assert not sent
    app.codec(stripe.Transfer, encode=stripe.Transfer.to_dict, decode=lambda d: stripe.Transfer.construct_from(d, None))
    assert [pay.once("id")] == [pay.once("id")] == sent
