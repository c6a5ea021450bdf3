"""`GET /runs`: pages, filters, and whose runs a caller sees."""

import asyncio

from starlette.testclient import TestClient

import covey
from covey._runtime import RunFilter, page_of_runs, service_of
from covey.serve import Caller, app


@covey.agent
async def clerk(ctx, message):
    if message == "break":
        raise RuntimeError("it broke")
    return await ctx.ask_person("Who?") if message == "ask" else f"answer to {message}"


def test_pages_and_filters(store):
    def auth(request):
        return Caller(name := request.headers["who"], operator=name == "dana")

    groups = [covey.Group(name, covey.Pipeline(["clerk"]), [clerk], store=store) for name in "gh"]
    with TestClient(app(groups, auth=auth)) as client:
        for n, message in enumerate(["Straße", "ask", "break", "100%", "hi", "hi"]):
            body = {
                "group": "gh"[n % 2],
                "message": message,
                "run_id": str(n),
                "conversation": f"c{n % 3}",
            }
            client.post("/runs?wait=true", json=body, headers={"who": "ann" if n < 4 else "an"})

        def found(who="dana", **filters):
            ids, cursor = "", ""
            while cursor is not None:
                query = {"limit": 2, "cursor": cursor, **filters}
                page = client.get("/runs", params=query, headers={"who": who}).json()
                ids, cursor = ids + "".join(run["run_id"][-1] for run in page["runs"]), page["next"]
            return ids

        assert (found(), found("ann"), found("an"), found("bob")) == ("543210", "3210", "54", "")
        assert (found(group="h"), found(group="h", status="completed")) == ("531", "53")
        assert found(status="waiting") == found(waiting_for="question") == "1"
        assert (found(error_code="MEMBER_ERROR"), found(waiting_for="doubt")) == ("2", "")
        assert found(conversation="@ann:c0") == found("ann", conversation="c0") == "30"
        assert found("an", conversation="@ann:c0") == ""
        assert (found(search="STRASSE answer"), found(search="%")) == ("0", "3")
        for wrong in ("limit=0", "cursor=x", "status=done", "stauts=failed"):
            assert client.get(f"/runs?{wrong}", headers={"who": "dana"}).status_code == 400


def test_every_back_end_lists_its_runs(on):
    group = on.group(covey.Pipeline(["clerk"]), [clerk])

    async def main():
        for message in ("ask", "hi", "ho"):
            await group.run(message, run_id=message)
        service = service_of(group)
        while len((await page_of_runs(service, RunFilter(), 9))[0]) < 3:
            await asyncio.sleep(0.1)  # Temporal's list lags behind
        first, cursor = await page_of_runs(service, RunFilter(), 2)
        rest, end = await page_of_runs(service, RunFilter(), 2, cursor)
        waiting, _ = await page_of_runs(service, RunFilter(waiting_for="question"), 2)
        return (
            sorted(run.record.id for run in first + rest),
            end,
            [run.record.id for run in waiting],
        )

    assert on.run(group, main()) == (["ask", "hi", "ho"], None, ["ask"])
