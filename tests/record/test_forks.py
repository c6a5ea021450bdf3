"""Forks keep what still holds, and never act on the world by themselves."""

import json

import pytest
from model_server import ModelServer
from support import Own, covey_command, covey_in_process, run, says, scripted

import covey
from covey._runtime import service_of
from covey.testing import ScriptedModel, call


class Desk:
    """A triage and a clerk on scripted models. The clerk refunds what its instructions say."""

    def __init__(self, store):
        self.store, self.ledger, self.asked, self.looks = store, [], [], []

    def group(self, amount=50, tone="Be kind.", sort="Sort it.", **options):
        @covey.tool(side_effecting=True, **options)
        def refund(charge: str, amount: int) -> str:
            self.ledger.append(amount)
            if amount == 13:
                raise ConnectionError("reset")
            return f"refund {len(self.ledger)}"

        @covey.tool
        def look() -> int:
            self.looks.append(1)
            return len(self.looks)

        def clerk(request):
            self.asked.append("clerk")
            last = request.messages[-1]
            if last.role != "tool":
                return call("look")
            if last.tool == "look":
                return call("refund", charge="c1", amount=amount)
            return f"{request.instructions} {last.text}"

        def triage(request):
            self.asked.append("triage")
            return "billing"

        members = [
            covey.Agent("triage", model=ScriptedModel(triage), instructions=sort),
            covey.Agent(
                "clerk",
                model=ScriptedModel(clerk),
                instructions=f"{tone} {amount}",
                tools=[look, refund],
            ),
        ]
        return covey.Group("desk", covey.Pipeline(["triage", "clerk"]), members, store=self.store)

    def began(self, **settings):
        result = run(self.group(**settings).run("Refund c1", run_id="p", conversation="c"))
        self.asked.clear()
        return result


@pytest.fixture
def desk(store):
    return Desk(store)


def test_an_unchanged_fork_keeps_every_step(desk):
    parent, group = desk.began(), desk.group()
    fork = run(group.fork("p", run_id="f"))
    assert (fork.output, desk.asked, desk.looks, desk.ledger) == (parent.output, [], [1], [50])
    assert fork.total_usage.tokens == 0
    assert run(service_of(group).get("f")).journal.parted is None
    assert run(group.fork("p", run_id="f")).output == parent.output
    with pytest.raises(covey.UsageError, match="another run"):
        run(group.fork("p", run_id="p"))


def test_a_fork_goes_on_from_the_first_change_and_leaves_the_parent_alone(desk):
    parent, group = desk.began(), desk.group(tone="Be brief.")
    history = run(group.history("c"))
    fork = run(group.fork("p", run_id="f"))
    assert fork.output == "Be brief. 50 refund 1"
    assert (desk.asked, desk.ledger) == (["clerk"] * 3, [50])
    assert run(service_of(group).get("f")).journal.parted.reason == "clerk's instructions changed"
    assert run(desk.group(tone="Again.").fork("f")).output == "Again. 50 refund 1"
    assert run(group.history("c")) == history
    assert run(group.result("p")).trace == parent.trace
    assert group.forget("c").runs == 3


def test_a_new_effect_waits_for_approval(desk):
    desk.began()
    group = desk.group(amount=70)
    [request] = run(group.fork("p", run_id="f")).pending
    assert (request.kind, request.arguments["amount"], desk.ledger) == ("approval", 70, [50])
    assert "fork" in request.text
    run(group.fork("p", run_id="g"))
    history = run(group.history("c"))
    assert run(group.approve("f")).output == "Be kind. 70 refund 2"
    run(service_of(group).delete(["p"]))
    with pytest.raises(covey.UsageError, match="was deleted"):
        run(group.approve("g"))
    run(group.cancel("g"))
    assert (desk.ledger, run(group.history("c"))) == ([50, 70], history)


def test_whoever_approves_is_told_that_the_parent_waits_too(desk):
    desk.began(approval=True)
    group = desk.group(approval=True)
    assert "may do it twice" in run(group.fork("p", run_id="f")).pending[0].text
    run(group.approve("p"))
    assert (run(group.approve("f")).output, desk.ledger) == ("Be kind. 50 refund 1", [50])


def test_at_every_event_what_came_before_is_kept_and_no_effect_is_made(desk):
    events = desk.began().trace.events
    group = desk.group(tone="Be brief.", sort="Sort it well.")
    for index, event in enumerate(events):
        desk.asked.clear()
        fork = run(group.fork("p", at=event.event_id))
        assert [e.event_id for e in fork.trace.events[:index]] == [
            e.event_id for e in events[:index]
        ]
        assert ("triage" in desk.asked) == (index <= 2)
        assert fork.output == f"Be {'kind' if event.event_id == 'end' else 'brief'}. 50 refund 1"
    assert desk.ledger == [50]
    with pytest.raises(covey.UsageError, match="has no event"):
        run(group.fork("p", at="nowhere"))


def test_an_effect_in_doubt_is_not_repeated_by_a_fork_even_if_idempotent(desk):
    events = desk.began(amount=13, idempotent=True).trace.events
    tries, group = len(desk.ledger), desk.group(amount=13, idempotent=True)
    for at in (None, *(event.event_id for event in events)):
        [request] = run(group.fork("p", at=at)).pending
        assert "may or may not have happened" in request.text and request.kind == "approval"
    assert len(desk.ledger) == tries


def test_a_fork_has_its_own_copies_of_state_and_memory(store):
    async def keeper(ctx, message):
        await ctx.memory.append("notes", message)
        count = await ctx.update_state("count", lambda n: n + 1, 0)
        await ctx.memory.update("notes", str.upper)
        return f"{count} {(await ctx.memory.read('notes')).content!r} {ctx.random()}"

    member = covey.agent(keeper, memory=[covey.Memory("notes", permission="read_write")])
    group = covey.Group("g", covey.Pipeline(["keeper"]), [member], store=store)
    _, second, _ = (run(group.run(text, run_id=text)) for text in ("a", "b", "c"))
    assert run(group.fork("b")).output == second.output
    for event in second.trace.events:
        assert run(group.fork("b", at=event.event_id)).output.startswith("2 'A\\nB' ")
    assert run(group.run("d")).output.startswith("4 'A\\nB\\nC\\nD' ")


def test_answers_and_the_winners_of_races_are_kept(store):
    async def pattern(ctx, message):
        _, first = await ctx.race(ctx.ask("slow", message), ctx.ask("quick", message))
        return f"{first} {await ctx.ask_person('Who?')}"

    heard = []
    members = [
        scripted("slow", "tortoise", delay=9, heard=heard),
        scripted("quick", "hare", delay=1),
    ]
    group = covey.Group("g", Own(pattern), members, store=store)
    run(group.run("go", run_id="p"))
    run(group.resolve("p", answer="Ann"))
    assert (run(group.fork("p")).output, len(heard)) == ("hare Ann", 1)


def test_temporal_says_why_it_cannot_fork():
    group = covey.Group("g", covey.Pipeline(["a"]), [says("a")], temporal="127.0.0.1:1")
    with pytest.raises(covey.UsageError, match="Forking needs a store"):
        run(group.fork("p"))


CODE = """
import covey

@covey.tool(side_effecting=True)
def refund() -> str:
    with open("ledger", "a") as file:
        file.write("refund\\n")
    return "done"
"""
FILE = """
[[groups]]
name = "desk"
pattern = "round_robin"
[[groups.members]]
name = "clerk"
instructions = "{}"
tools = ["desk:refund"]
model = {{ provider = "openai", model = "m", base_url = "{}/v1" }}
"""


def test_the_commands_show_an_old_prompt_and_fork_under_a_new_one(tmp_path):
    def reply(body):
        first, *_, last = body["messages"]
        return {"text": first["content"]} if last["role"] == "tool" else {"calls": [("refund", {})]}

    def command(*arguments, call=covey_in_process):
        done = call(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    (tmp_path / "desk.py").write_text(CODE)
    with ModelServer(reply) as server:
        (tmp_path / "covey.toml").write_text(FILE.format("Old rules.", server.url))
        command("run", "desk", "Refund it", "--run-id", "p", call=covey_command)
        (tmp_path / "covey.toml").write_text(FILE.format("New rules.", server.url))
        forked = command("runs", "fork", "p", "--run-id", "f", "--json", call=covey_command)
    assert "New rules." in forked["output"]
    calls = command("runs", "show", "p", "--json")["model_calls"]
    assert [each["instructions"][:10] for each in calls] == ["Old rules."] * 2
    assert (tmp_path / "ledger").read_text() == "refund\n"
    assert "clerk's instructions changed" in command("runs", "show", "f")
    [fork] = command("runs", "list", "--search", "NEW refund", "--json")
    assert (fork["run_id"], fork["forked_from"], fork["cost"]) == ("f", "p", None)
