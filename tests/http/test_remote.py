"""Remote members, against real servers."""

import asyncio
import contextlib
import signal
import socket
import sqlite3
import threading

import pytest
import uvicorn
from a2a import types as a2a
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from ports import free_port
from starlette.applications import Starlette
from support import alone, says, wait_until

import covey

TOKEN = "a-token-for-tests-only"
NO_RETRIES = covey.Limits(retries=0)
# A real deadline for a test to sit out. Handing over a job takes a hundredth of it.
TURN_SECONDS = 15


def remote(server, name="far", **options):
    return covey.Remote(name, url=f"{server.url}/a2a/desk", **options)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def runs_at(server):
    with contextlib.closing(sqlite3.connect(server.folder / ".covey" / "state.db")) as store:
        rows = store.execute(
            "SELECT json_extract(CAST(opening AS TEXT), '$.message'), id FROM runs"
        )
        return dict(rows)


@pytest.mark.slow
def test_a_stopped_server_is_suspected_and_its_late_result_is_refused(
    server, serve, tmp_path, monkeypatch
):
    first = serve(token=TOKEN).ready()
    first.http.get("/a2a/desk/.well-known/agent-card.json")
    (tmp_path / "covey.toml").write_text(f"""
        [[groups]]
        name = "jobs"
        pattern = "contract_net"
        liveness = {{ interval = 0.5, settings = {{ min_std = 3, first_interval = 5 }} }}
        [[groups.members]]
        name = "a"
        url = "{first.url}/a2a/desk"
        headers = {{ Authorization = "Bearer $A_TOKEN" }}
        [[groups.members]]
        name = "b"
        url = "{server.url}/a2a/desk"
    """)
    group = covey.load("jobs", tmp_path)
    with pytest.raises(covey.UsageError, match="A_TOKEN is not set"):
        asyncio.run(group.run("x"))
    monkeypatch.setenv("A_TOKEN", TOKEN)

    async def main():
        running = asyncio.ensure_future(group.run("hold job"))
        await until(lambda: first.noted("hold job"))
        first.process.send_signal(signal.SIGSTOP)
        await until(lambda: server.noted("hold job"))
        first.release("hold job")
        first.process.send_signal(signal.SIGCONT)
        late = await asyncio.to_thread(first.ended, runs_at(first)["hold job"])
        # As it wakes, it also finds covey's request to cancel. Either may come first.
        assert late["output"] == "done hold job" or late["status"] == "cancelled"
        await asyncio.sleep(1.2)  # longer than between two polls
        assert not running.done()
        server.release("hold job")
        return await running

    result = asyncio.run(main())
    assert [(each.agent, each.text) for each in result.responses] == [("b", "done hold job")]
    assert [(each.agent, each.code) for each in result.failures] == [("a", "SUSPECTED")]
    assert all(TOKEN.encode() not in f.read_bytes() for f in (tmp_path / ".covey").iterdir())

    refused = asyncio.run(alone(remote(first)).run("x")).error
    assert refused.code == "REMOTE_ERROR" and "HTTP 401" in refused.message


async def interrupt(group, server, message):
    running = asyncio.ensure_future(group.run(message, run_id=message))
    await until(lambda: server.noted(message))
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.parametrize("acts", [False, True])
def test_a_resumed_run_finds_its_job_and_does_not_start_another(server, acts):
    message = f"hold resumed {acts}"
    group = alone(remote(server, side_effecting=acts, idempotent=acts))
    asyncio.run(interrupt(group, server, message))
    server.release(message)
    assert asyncio.run(group.resume(message)).output == f"done {message}"
    assert server.noted(message) == 1


def test_a_job_with_side_effects_is_never_repeated_on_a_guess(server):
    group = alone(remote(server, side_effecting=True))
    asyncio.run(interrupt(group, server, "hold doubt"))
    assert [each.kind for each in asyncio.run(group.resume("hold doubt")).pending] == ["doubt"]
    assert asyncio.run(group.resolve("hold doubt", done=True, result="Seen.")).output == "Seen."
    server.release("hold doubt")


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.slow
def test_a_job_with_side_effects_that_times_out_goes_to_no_other_member(server, idempotent):
    members = [remote(server, name, side_effecting=True, idempotent=idempotent) for name in "ab"]
    limits = covey.Limits(turn_timeout=TURN_SECONDS, grace=0.1, retries=0)
    group = covey.Group("g", covey.ContractNet(), members, limits=limits)
    message = f"hold one taker {idempotent}"
    assert asyncio.run(group.run(message)).status == "waiting"
    assert server.noted(message) == 1
    server.release(message)


@pytest.mark.slow
def test_a_job_that_is_given_up_is_cancelled_and_can_be_tried_again(server):
    group = alone(remote(server), limits=covey.Limits(turn_timeout=TURN_SECONDS))

    assert asyncio.run(group.run("hold slow", run_id="r")).error.code == "TIMEOUT"
    assert server.ended(runs_at(server)["hold slow"])["status"] == "cancelled"
    server.release("hold slow")
    assert asyncio.run(group.resume("r")).output == "done hold slow"


def test_a_remote_question_or_approval_reaches_a_person(server):
    group = alone(remote(server))
    assert asyncio.run(group.run("ask", run_id="q")).pending[0].text == "Who is it?"
    assert asyncio.run(group.resolve("q", answer="Zoë")).output == "hello Zoë"
    assert "needs approval" in asyncio.run(group.run("pay", run_id="p")).pending[0].text
    server.http.post(f"/runs/{runs_at(server)['pay']}/approve")
    assert asyncio.run(group.resolve("p", answer="Approved there.")).output == "paid"
    failure = asyncio.run(group.run("break")).error
    assert failure.code == "REMOTE_ERROR" and "it broke" in failure.message


def test_it_is_shown_what_other_members_said(server):
    group = covey.Group("g", covey.RoundRobin(2), [says("near", "Blue."), remote(server)])
    assert "[near] Blue." in asyncio.run(group.run("Which colour?")).responses[-1].text


def test_it_is_told_the_type_of_its_answer_and_that_it_has_no_lent_tools(server):
    class Counting:
        async def run(self, ctx, message):
            return await ctx.ask("far", message, output=list[int], tools=[covey.tool(free_port)])

    asyncio.run(covey.Group("g", Counting(), [remote(server)]).run("Count."))
    [sent] = [message for message in runs_at(server) if message.endswith("Count.")]
    assert '"integer"' in sent and "cannot call the tools" in sent


@pytest.mark.parametrize(("acts", "code"), [(False, "SUSPECTED"), (True, "NOT_DONE")])
def test_a_server_that_is_down_loses_the_job_at_once(acts, code):
    down = covey.Remote("a", url=f"http://127.0.0.1:{free_port()}", side_effecting=acts)
    group = covey.Group("g", covey.ContractNet(), [down, says("b")], limits=NO_RETRIES)
    result = asyncio.run(group.run("job"))
    assert (result.output, result.failures[0].code) == ("b(job)", code)


class Foreign(AgentExecutor):
    async def execute(self, context, event_queue):
        if context.get_user_input() == "quick":
            said = a2a.Message(message_id="m", role="ROLE_AGENT", parts=[{"text": "at once"}])
            return await event_queue.enqueue_event(said)
        ids = {"id": context.task_id, "context_id": context.context_id}
        await event_queue.enqueue_event(a2a.Task(**ids, status={"state": "TASK_STATE_WORKING"}))
        updater = TaskUpdater(event_queue, *ids.values())
        await asyncio.sleep(0.1)
        await updater.add_artifact([a2a.Part(text="in "), a2a.Part(text="pieces")])
        return await updater.complete()

    async def cancel(self, context, event_queue):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("binding", "version"), [("JSONRPC", "1.0"), ("JSONRPC", "0.3"), ("HTTP+JSON", "1.0")]
)
def test_an_agent_made_with_the_official_sdk_is_a_member(binding, version):
    listening = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    interface = {"url": url, "protocol_binding": binding, "protocol_version": version}
    card = a2a.AgentCard(name="foreign", supported_interfaces=[interface])
    handler = DefaultRequestHandler(Foreign(), InMemoryTaskStore(), card)
    routes = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
    app = Starlette(routes=[*create_agent_card_routes(card), *routes, *create_rest_routes(handler)])
    foreign = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    thread = threading.Thread(target=foreign.run, args=([listening],), daemon=True)
    thread.start()
    try:
        group = alone(covey.Remote("far", url=url))
        assert asyncio.run(group.run("quick")).output == "at once"
        assert asyncio.run(group.run("slow")).output == "in pieces"
        other_name = url.replace("127.0.0.1", "localhost")
        guarded = alone(covey.Remote("far", url=other_name, headers={"X-Key": "secret"}))
        assert "not given its headers" in asyncio.run(guarded.run("quick")).error.message
    finally:
        foreign.should_exit = True
        thread.join(10)


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ('url = "127.0.0.1:1"', "url must look like"),
        ('url = "http://me:secret@127.0.0.1:1"', "Give a token in headers"),
        ('url = "http://127.0.0.1:1", model = "openai:x"', "has no use for model"),
        ('url = "http://127.0.0.1:1", idempotent = true', "needs side_effecting"),
        ('model = "openai:x", side_effecting = true', "without a url"),
    ],
)
def test_a_mistake_in_the_file_names_the_member(tmp_path, keys, says):
    file = f'[[groups]]\nname = "g"\npattern = "round_robin"\nmembers = [{{ name = "a", {keys} }}]'
    (tmp_path / "covey.toml").write_text(file)
    with pytest.raises(covey.UsageError, match=f'member "a": .*{says}'):
        covey.load("g", tmp_path)


def test_the_simulator_stands_in_for_it():
    group = alone(covey.Remote("far", url="http://127.0.0.1:9", side_effecting=True))
    heard = set()
    fakes = {"far": lambda message: heard.add(message) or "Faked."}
    report = covey.sim.simulate(group, "job", seeds=100, fakes=fakes)
    assert (report.passed, heard) == (True, {"job"})
    assert {"tool.timeout", "member.crash"} <= set(report.faults_fired)


def test_a_remote_member_counts_as_no_unreached_tool_and_cannot_be_a_leader():
    far = covey.Remote("far", url="http://127.0.0.1:9/a2a/desk")
    assert covey.sim.simulate(alone(far), "go", seeds=5).unreached_tools == []
    with pytest.raises(covey.UsageError, match="could not delegate"):
        covey.Group("g", covey.Supervisor("far"), [far])
