"""The refund desk in each framework, written as its own docs would have it.

Each function takes a scenario and asks its questions in one conversation. Where a framework ends
the run on a tool's exception, the desk uses its documented way to tell the model instead.
"""

import contextlib
import functools
import json
import os
import uuid

from scripted import lookup, next_reply, refund

ANY_MODEL = {
    "vision": False,
    "function_calling": True,
    "json_output": False,
    "structured_output": False,
    "family": "unknown",
}


async def pydantic_ai(scenario, content=True):
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.models.instrumented import InstrumentationSettings

    Agent.instrument_all(InstrumentationSettings(include_content=content))

    @functools.wraps(refund)
    def refund_or_retry(charge_id: str, amount: int) -> str:
        try:
            return refund(charge_id, amount)
        except Exception as error:
            raise ModelRetry(str(error)) from error

    tools = [lookup, refund_or_retry]
    billing = Agent("openai-chat:billing", name="billing", tools=tools, retries=3)

    async def ask_billing(task: str) -> str:
        """Give billing a task."""
        try:
            return (await billing.run(task)).output
        except Exception:
            return "No reply."

    tools = [ask_billing] if scenario.shape == "delegate" else tools
    desk, history = Agent("openai-chat:desk", name="desk", tools=tools, retries=3), []
    for question in scenario.questions:
        history = (await desk.run(question, message_history=history)).all_messages()


async def langgraph(scenario):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.prebuilt import ToolNode, create_react_agent

    def agent(name, tools, **options):
        node = ToolNode([*map(tool, tools)], handle_tool_errors=True)
        return create_react_agent(ChatOpenAI(model=name), node, name=name, **options)

    billing = agent("billing", [lookup, refund])

    def ask_billing(task: str) -> str:
        """Give billing a task."""
        return billing.invoke({"messages": [("user", task)]})["messages"][-1].content

    tools = [ask_billing] if scenario.shape == "delegate" else [lookup, refund]
    desk = agent("desk", tools, checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": _new_id()}}
    for question in scenario.questions:
        desk.invoke({"messages": [("user", question)]}, thread)


async def openai_agents(scenario):
    import agents
    from openinference.instrumentation import using_session

    agents.set_default_openai_api("chat_completions")
    tools = [agents.function_tool(lookup), agents.function_tool(refund)]
    billing = agents.Agent("billing", model="billing", tools=tools)

    @agents.function_tool
    async def ask_billing(task: str) -> str:
        """Give billing a task."""
        return (await agents.Runner.run(billing, task)).final_output

    desk = agents.Agent(
        "desk",
        model="desk",
        tools=[ask_billing] if scenario.shape == "delegate" else tools,
        handoffs=[billing] if scenario.shape == "handoff" else [],
    )
    history = []
    with using_session(_new_id()):
        for question in scenario.questions:
            asked = [*history, {"role": "user", "content": question}]
            history = (await agents.Runner.run(desk, asked, max_turns=20)).to_input_list()


async def autogen(scenario):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.conditions import TextMessageTermination
    from autogen_agentchat.teams import Swarm
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    def agent(name, tools, **options):
        client = OpenAIChatCompletionClient(model=name, model_info=ANY_MODEL)
        return AssistantAgent(name, client, tools=tools, max_tool_iterations=20, **options)

    billing = agent("billing", [lookup, refund])

    async def ask_billing(task: str) -> str:
        """Give billing a task."""
        return (await billing.run(task=task)).messages[-1].content

    desk = agent("desk", [ask_billing] if scenario.shape == "delegate" else [lookup, refund])
    if scenario.shape == "handoff":
        members = [agent("desk", [lookup, refund], handoffs=["billing"]), billing]
        desk = Swarm(members, termination_condition=TextMessageTermination("billing"))
    with _conversation():
        for question in scenario.questions:
            await desk.run(task=question)


async def strands(scenario):
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    def agent(name, tools, **options):
        model, tools = OpenAIModel(model_id=name), [*map(tool, tools)]
        return Agent(model, tools=tools, name=name, callback_handler=None, **options)

    def ask_billing(task: str) -> str:
        """Give billing a task."""
        return str(agent("billing", [lookup, refund])(task))

    tools = [ask_billing] if scenario.shape == "delegate" else [lookup, refund]
    desk = agent("desk", tools, trace_attributes={"session.id": _new_id()})
    for question in scenario.questions:
        await desk.invoke_async(question)


async def adk(scenario):
    from google.adk.agents import LlmAgent
    from google.adk.models import BaseLlm, LlmResponse
    from google.adk.runners import InMemoryRunner
    from google.adk.tools.agent_tool import AgentTool
    from google.genai.types import Content, Part

    class Scripted(BaseLlm):
        async def generate_content_async(self, llm_request, stream=False):
            reply = next_reply(self.model)
            if reply is None:
                raise RuntimeError("The model is unavailable.")
            parts = [Part(text=reply)] if isinstance(reply, str) else [call(*c) for c in reply]
            yield LlmResponse(content=Content(role="model", parts=parts))

    def call(name, arguments):
        if name == "transfer_to_billing":
            name, arguments = "transfer_to_agent", {"agent_name": "billing"}
        elif name == "ask_billing":
            name, arguments = "billing", {"request": arguments["task"]}
        return Part.from_function_call(name=name, args=arguments)

    def agent(name, tools, **options):
        def on_error(tool, args, tool_context, error):
            return {"status": "error", "error_message": str(error)}

        model = Scripted(model=name)
        return LlmAgent(
            name=name, model=model, tools=tools, on_tool_error_callback=on_error, **options
        )

    billing = agent("billing", [lookup, refund])
    tools = [AgentTool(billing)] if scenario.shape == "delegate" else [lookup, refund]
    desk = agent("desk", tools, sub_agents=[billing] if scenario.shape == "handoff" else [])
    await InMemoryRunner(desk).run_debug(list(scenario.questions), session_id=_new_id(), quiet=True)


async def openai_sdk(scenario):
    """No framework, so only the model's requests leave spans, each in a trace of its own."""
    import openai

    client, messages, tools = openai.OpenAI(), [], {"lookup": lookup, "refund": refund}
    for question in scenario.questions:
        messages.append({"role": "user", "content": question})
        while True:
            reply = client.chat.completions.create(model="desk", messages=messages)
            message = reply.choices[0].message
            messages.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                try:
                    result = tools[call.function.name](**json.loads(call.function.arguments))
                except Exception as error:
                    result = f"{type(error).__name__}: {error}"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def _new_id():
    return str(uuid.uuid4())


@contextlib.contextmanager
def _conversation():
    """For a framework with no session id: the program's own span holds the turns together."""
    from opentelemetry import trace

    with trace.get_tracer("desk").start_as_current_span("conversation"):
        yield


def _openinference_for_langchain():
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument()


def _openllmetry_for_langchain():
    from opentelemetry.instrumentation.langchain import LangchainInstrumentor

    LangchainInstrumentor().instrument()


def _openinference_for_agents():
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    # This takes the place of the SDK's own exporter, so nothing is sent to OpenAI.
    OpenAIAgentsInstrumentor().instrument(exclusive_processor=True)


def _openai_log_records():
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "true"
    OpenAIInstrumentor().instrument()


def _adk_with_content():
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "EVENT_ONLY"


def _adk_first_schema():
    os.environ["ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN"] = "1"


def _openinference_without_content():
    os.environ.update(OPENINFERENCE_HIDE_INPUTS="true", OPENINFERENCE_HIDE_OUTPUTS="true")
    _openinference_for_agents()


_DELEGATING, _ALL = {"alone", "delegate"}, {"alone", "delegate", "handoff"}

# For each set-up: the desk, what switches its instrumentation on, and the shapes that it has.
SETUPS = {
    "pydantic-ai": (pydantic_ai, None, _DELEGATING),
    "langgraph-openinference": (langgraph, _openinference_for_langchain, _DELEGATING),
    "langgraph-openllmetry": (langgraph, _openllmetry_for_langchain, _DELEGATING),
    "openai-agents": (openai_agents, _openinference_for_agents, _ALL),
    "autogen-with-logs": (autogen, _openai_log_records, _ALL),
    "strands": (strands, None, _DELEGATING),
    "adk": (adk, _adk_with_content, _ALL),
    "adk-first-schema": (adk, _adk_first_schema, _ALL),
    "openai-sdk-logs": (openai_sdk, _openai_log_records, {"alone"}),
    "pydantic-ai-no-content": (functools.partial(pydantic_ai, content=False), None, _DELEGATING),
    "openai-agents-no-content": (openai_agents, _openinference_without_content, _ALL),
    "autogen-no-content": (autogen, None, _ALL),
    "adk-no-content": (adk, None, _ALL),
}
