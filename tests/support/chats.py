"""One conversation with a scripted model, in each framework, behind one interface.

A script is a list of replies, and a reply is a list of `(tool, arguments)`. After its script the model says "done".
It gives each call a fresh id, and fails on a history with an unpaired call, as real providers do.
"""

import asyncio
import inspect
import json
import os
import uuid

import surefoot

os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"


class Held(Exception):
    """The framework stopped for an unknown outcome."""

    def __init__(self, run_id):
        self.run_id = run_id


class Chat:
    def __init__(self, app, tools, **options):
        self.app, self.tools, self.options = app, tools, options
        self.script = []
        self.told = []  # the tool results in the model's last request, as text
        self.requests = 0
        self.call_id = lambda: uuid.uuid4().hex
        self.build()

    def reply(self, asked, results):
        assert sorted(asked) == sorted(id for id, _ in results), "a call and its result are not paired"
        self.requests += 1
        self.told = [text for _, text in results]
        return [(self.call_id(), *call) for call in self.script.pop(0)] if self.script else []

    def turn(self, *script, conversation="chat"):
        """Send a new message."""
        return asyncio.run(self.aturn(*script, conversation=conversation))

    async def aturn(self, *script, conversation="chat"):
        self.script = list(script)
        try:
            return await self.send(conversation)
        except surefoot.OutcomeUnknown as error:
            raise Held(error.run_id) from None


class PydanticChat(Chat):
    """Outside a workflow. Like most programs, it keeps the messages of the turns that ended."""

    def build(self):
        from pydantic_ai import Agent
        from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import FunctionModel

        from surefoot.integrations.pydantic_ai import SurefootDurability

        def reply(messages, info):
            parts = [part for message in messages for part in message.parts]
            asked = [part.tool_call_id for part in parts if part.part_kind == "tool-call"]
            results = [
                (p.tool_call_id, text(p.content)) for p in parts if p.part_kind in ("tool-return", "retry-prompt")
            ]
            calls = [ToolCallPart(name, args, tool_call_id=id) for id, name, args in self.reply(asked, results)]
            return ModelResponse(parts=calls or [TextPart("done")])

        capability = SurefootDurability(self.app, **self.options)
        self.agent = Agent(FunctionModel(reply), tools=self.tools, capabilities=[capability])
        self.histories = {}

    async def send(self, conversation):
        result = await self.run(conversation_id=conversation, message_history=self.histories.get(conversation))
        self.histories[conversation] = result.all_messages()
        return result.output

    async def run(self, **options):
        return await self.agent.run("go", **options)

    def forget(self):
        self.histories.clear()


class DurablePydanticChat(PydanticChat):
    """Each turn is a workflow."""

    async def run(self, **options):
        from surefoot.integrations.pydantic_ai import durable_run

        return await durable_run(self.agent, f"turn-{uuid.uuid4().hex}", "go", **options)


class LangGraphChat(Chat):
    """`create_agent`, awaited. Like many programs, it patches an error in for each call that a new message cuts off."""

    def build(self):
        from langchain.agents import create_agent
        from langgraph.checkpoint.memory import InMemorySaver

        from surefoot.integrations.langgraph import SurefootMiddleware

        self.middleware = SurefootMiddleware(self.app, **self.options)
        self.graph = create_agent(self.model(), self.tools, checkpointer=InMemorySaver(), middleware=[self.middleware])

    def model(chat):
        from langchain_core.language_models import BaseChatModel
        from langchain_core.messages import AIMessage
        from langchain_core.outputs import ChatGeneration, ChatResult

        class Model(BaseChatModel):
            _llm_type = "scripted"

            def bind_tools(self, tools, **options):
                return self

            def _generate(self, messages, *args, **options):
                asked = [call["id"] for message in messages for call in getattr(message, "tool_calls", ())]
                results = [(each.tool_call_id, text(each.content)) for each in messages if each.type == "tool"]
                calls = [{"id": id, "name": name, "args": args} for id, name, args in chat.reply(asked, results)]
                message = AIMessage("" if calls else "done", tool_calls=calls)
                return ChatResult(generations=[ChatGeneration(message=message)])

        return Model()

    def config(self, conversation="chat"):
        return {"configurable": {"thread_id": conversation}}

    async def send(self, conversation):
        from langchain_core.messages import ToolMessage

        messages = self.graph.get_state(self.config(conversation)).values.get("messages", [])
        stored = self.graph.checkpointer.get(self.config(conversation)) or {"channel_values": {}}
        answered = [each.tool_call_id for each in stored["channel_values"].get("messages", []) if each.type == "tool"]
        asked = [call["id"] for message in messages for call in getattr(message, "tool_calls", ())]
        patches = [ToolMessage("cut off", tool_call_id=id) for id in asked if id not in answered]
        return self.ending(await self.invoke({"messages": [*patches, "go"]}, self.config(conversation)))

    async def invoke(self, request, config):
        return await self.graph.ainvoke(request, config, durability="sync")

    def resume(self, request=None):
        return self.ending(asyncio.run(self.invoke(request, self.config())))

    def ending(self, result):
        for interrupt in result.get("__interrupt__", ()):
            if isinstance(interrupt.value, dict) and interrupt.value.get("surefoot"):
                raise Held(interrupt.value["run_id"])
            return interrupt.value
        return result["messages"][-1].content

    def forget(self):
        self.graph.checkpointer.delete_thread("chat")


class ToolNodeChat(LangGraphChat):
    """A hand-built graph, invoked without a loop, whose node would tell the model of any exception."""

    def build(self):
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        from surefoot.integrations.langgraph import SurefootMiddleware

        model, guard = self.model(), SurefootMiddleware(self.app, **self.options)
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(self.tools, handle_tool_errors=True, wrap_tool_call=guard.wrap_tool_call))
        graph.set_entry_point("model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        self.graph = graph.compile(InMemorySaver())

    async def invoke(self, request, config):
        return await asyncio.to_thread(self.graph.invoke, request, config, durability="sync")


class AdkChat(Chat):
    def build(self, sessions=None, plugins=(), resumable=False, **agent_options):
        from google.adk.agents import LlmAgent
        from google.adk.apps import App, ResumabilityConfig
        from google.adk.models import BaseLlm, LlmResponse
        from google.adk.runners import Runner
        from google.genai import types

        from surefoot.integrations.adk import SurefootPlugin, SurefootSessionService

        chat = self

        class Model(BaseLlm):
            async def generate_content_async(self, request, stream=False):
                parts = [part for content in request.contents for part in content.parts]
                asked = [part.function_call.id for part in parts if part.function_call]
                responses = [part.function_response for part in parts if part.function_response]
                results = [(each.id, text(each.response.get("result", each.response))) for each in responses]
                calls = [
                    types.FunctionCall(id=id, name=name, args=args) for id, name, args in chat.reply(asked, results)
                ]
                parts = [types.Part(function_call=call) for call in calls] or [types.Part(text="done")]
                yield LlmResponse(content=types.Content(role="model", parts=parts))

        agent = LlmAgent(name="support", model=Model(model="scripted"), tools=self.tools, **agent_options)
        app = App(
            name="shop",
            root_agent=agent,
            plugins=[*plugins, SurefootPlugin(self.app, **self.options)],
            resumability_config=ResumabilityConfig(is_resumable=True) if resumable else None,
        )
        self.sessions = sessions or SurefootSessionService(self.app)
        self.runner = Runner(app=app, session_service=self.sessions, auto_create_session=True)

    async def send(self, conversation, **options):
        from google.genai import types

        options = options or {"new_message": types.UserContent("go")}
        self.events = [e async for e in self.runner.run_async(user_id="u", session_id=conversation, **options)]
        return [event for event in self.events if event.content][-1].content.parts[0].text

    def session(self):
        return asyncio.run(self.sessions.get_session(app_name="shop", user_id="u", session_id="chat"))

    def forget(self):
        asyncio.run(self.sessions.delete_session(app_name="shop", user_id="u", session_id="chat"))


class OpenAIChat(Chat):
    """The OpenAI Agents SDK outside a workflow. It keeps the items of the turns that ended."""

    def build(self, **agent_options):
        from agents import Agent, function_tool

        from surefoot.integrations.openai_agents import SurefootRunner

        tools = [function_tool(each, strict_mode=False) if inspect.isfunction(each) else each for each in self.tools]
        self.runner = SurefootRunner(self.app, **self.options)
        self.agent = Agent("support", model=self.model(), tools=tools, **agent_options)
        self.histories = {}

    def model(chat):
        from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

        def reply(request):
            model.enqueue(ModelStep.respond(reply))
            asked = [item["call_id"] for item in request.input if item.get("type") == "function_call"]
            outputs = [item for item in request.input if item.get("type") == "function_call_output"]
            calls = chat.reply(asked, [(item["call_id"], text(item["output"])) for item in outputs])
            return [function_call(name, args, call_id=id) for id, name, args in calls] or [assistant_message("done")]

        model = ScriptedModel([ModelStep.respond(reply)])
        return model

    async def send(self, conversation):
        items = [*self.histories.get(conversation, ()), {"role": "user", "content": "go"}]
        result = await self.run(items, run_config={"group_id": conversation})
        self.histories[conversation] = result.to_input_list()
        return result.final_output

    async def run(self, items, **options):
        return await self.runner.run(self.agent, items, **options)

    def forget(self):
        self.histories.clear()


class DurableOpenAIChat(OpenAIChat):
    """Each turn is a workflow."""

    async def run(self, items, **options):
        return await self.runner.durable_run(self.agent, f"turn-{uuid.uuid4().hex}", items, **options)


def text(content):
    return content if isinstance(content, str) else json.dumps(content, default=str)


class Jobs:
    """A provider whose replies can be lost, with the tool that calls it."""

    def __init__(self):
        self.made = []
        self.faults = []  # raised in turn, after the job is made
        self.refusals = []  # raised in turn, instead

        def create_job(name: str, size: float = 1) -> str:
            """Create a job."""
            if self.refusals:
                raise self.refusals.pop(0)
            self.made.append(name)
            if self.faults:
                raise self.faults.pop(0)
            return f"job-{len(self.made)}"

        self.tool = create_job


JOB = ("create_job", {"name": "nightly"})
