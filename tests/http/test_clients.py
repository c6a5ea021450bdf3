"""The official openai and a2a-sdk clients."""

import asyncio
import uuid
from urllib.parse import quote

import httpx
import openai
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.utils import errors

State = a2a.TaskState


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as made:
        yield made


def chat(client, text, model="desk", earlier=(), **options):
    messages = [*earlier, {"role": "user", "content": text}]
    return client.chat.completions.create(model=model, messages=messages, **options)


def said(completion):
    return completion.choices[0].message.content


def test_a_group_is_a_model(client):
    assert [model.id for model in client.models.list()] == ["desk", "two/step ü"]
    assert client.models.retrieve("two/step ü").id == "two/step ü"
    whole = chat(client, [{"type": "text", "text": "Write"}], "two/step ü", temperature=0)
    assert (said(whole), whole.usage.total_tokens > 0) == ("The answer.", True)
    *chunks, last = chat(
        client, "Write", "two/step ü", stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == "The answer."
    thought = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert thought == "[draft] a rough draft\n\n[edit] The answer."
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("stop", whole.usage)


def test_history_is_the_clients_unless_it_names_a_conversation(client):
    earlier = [{"role": "user", "content": "I am Zoë"}, {"role": "assistant", "content": "Hi"}]
    assert "user: I am Zoë\n\nassistant: Hi" in said(chat(client, "Who?", earlier=earlier))
    chat(client, "one", metadata={"conversation": "chat-1"})
    named = {"Covey-Conversation": "chat-1"}
    assert said(chat(client, "recall", earlier=earlier, extra_headers=named)) == "one|done one"


def test_the_clients_retries_run_nothing_twice(server, client):
    key = {"Idempotency-Key": "k1"}
    assert len({chat(client, "keyed", extra_headers=key).id for _ in range(2)}) == 1
    before = server.noted("break")
    with pytest.raises(openai.InternalServerError, match="it broke"):
        chat(client, "break")
    assert (server.noted("keyed"), server.noted("break")) == (1, before + 1)


def test_a_wait_a_failure_and_a_bad_request_are_openai_errors(server, client):
    with pytest.raises(openai.ConflictError, match="needs approval") as waiting:
        chat(client, "pay")
    run_id = waiting.value.response.headers["Covey-Run-Id"]
    assert server.http.post(f"/runs/{run_id}/approve?wait=true").json()["output"] == "paid"
    with pytest.raises(openai.APIError, match="it broke"):
        list(chat(client, "break", stream=True))
    with pytest.raises(openai.NotFoundError):
        chat(client, "x", "gpt-5")
    with pytest.raises(openai.BadRequestError, match="Leave out n"):
        chat(client, "x", n=2)
    with pytest.raises(openai.BadRequestError, match="must hold its bytes"):
        chat(client, [{"type": "image_url", "image_url": {"url": "data:,"}}])


def with_agent(server, use, group="desk", **config):
    async def main():
        url = f"{server.url}/a2a/{quote(group)}"
        async with (
            httpx.AsyncClient(timeout=60) as http,
            await create_client(url, ClientConfig(httpx_client=http, **config)) as agent,
        ):
            await use(agent)

    asyncio.run(main())


async def send(agent, text, **fields):
    fields = {"message_id": uuid.uuid4().hex, "parts": [a2a.Part(text=text)], **fields}
    request = a2a.SendMessageRequest(message=a2a.Message(role=a2a.Role.ROLE_USER, **fields))
    return [reply async for reply in agent.send_message(request)]


def test_a_group_is_an_a2a_agent(server):
    async def use(agent):
        async def task(text, **fields):
            return (await send(agent, text, **fields))[0].task

        first = await task("over a2a", message_id="m1")
        assert first.artifacts[0].parts[0].text == "done over a2a"
        assert await task("over a2a", message_id="m1") == first
        assert await agent.get_task(a2a.GetTaskRequest(id=first.id)) == first
        recalled = await task("recall", context_id=first.context_id)
        assert recalled.artifacts[0].parts[0].text == "over a2a|done over a2a"
        assert (await task("break")).status.state == State.TASK_STATE_FAILED

        asking = await task("ask")
        assert asking.status.state == State.TASK_STATE_INPUT_REQUIRED
        assert (await task("Zoë", task_id=asking.id)).artifacts[0].parts[0].text == "hello Zoë"
        paying = await task("pay")
        assert paying.status.state == State.TASK_STATE_AUTH_REQUIRED
        with pytest.raises(errors.UnsupportedOperationError):
            await task("I approve", task_id=paying.id)
        with pytest.raises(errors.TaskNotFoundError):
            await agent.get_task(a2a.GetTaskRequest(id="none"))
        with pytest.raises(errors.TaskNotCancelableError):
            await agent.cancel_task(a2a.CancelTaskRequest(id=first.id))
        with pytest.raises(errors.ContentTypeNotSupportedError):
            await task("", parts=[a2a.Part(url="http://127.0.0.1:1/a.png")])

    with_agent(server, use, streaming=False)
    assert server.noted("over a2a") == 1


def test_an_a2a_task_is_streamed(server):
    async def use(agent):
        first, *_, answer, last = await send(agent, "Write")
        assert first.task.status.state == State.TASK_STATE_WORKING
        assert answer.artifact_update.artifact.parts[0].text == "The answer."
        assert last.status_update.status.state == State.TASK_STATE_COMPLETED

    with_agent(server, use, "two/step ü")


def test_an_a2a_task_is_followed_and_cancelled(server):
    async def use(agent):
        message = a2a.Message(message_id="m2", role="ROLE_USER", parts=[{"text": "hold a2a"}])
        sending = agent.send_message(a2a.SendMessageRequest(message=message))
        task = (await anext(sending)).task
        await sending.aclose()
        updates = agent.subscribe(a2a.SubscribeToTaskRequest(id=task.id))
        assert (await anext(updates)).task.status.state == State.TASK_STATE_WORKING
        await agent.cancel_task(a2a.CancelTaskRequest(id=task.id))
        *_, last = [update async for update in updates]
        assert last.status_update.status.state == State.TASK_STATE_CANCELED

    with_agent(server, use)


def test_a_client_of_a2a_0_3_is_understood(server):
    card = server.http.get("/a2a/desk/.well-known/agent-card.json").json()
    message = {"messageId": "m3", "role": "user", "parts": [{"kind": "text", "text": "old"}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
    task = server.http.post(card["url"], json=call).json()["result"]
    assert task["artifacts"][0]["parts"][0]["text"] == "done old"
