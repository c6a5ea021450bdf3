import asyncio
import contextlib
import http.server
import json
import threading

import pytest
from support import run, says, scripted

import covey
from covey.testing import VirtualClock

MINUTE = 60


def trigger(kind, name=None, priority="medium", **settings):
    return {"name": name or kind, "priority": priority, "condition": {"type": kind, **settings}}


def watcher(*triggers, members=None, store=None, **options):
    """The group, and the minute and content of each proactive message."""
    sent = []

    def notify(notice):
        sent.append((round(asyncio.get_running_loop().time() / MINUTE), notice))

    options = {"check_interval": 10 * MINUTE, "notify": notify, **options}
    pattern = covey.Sleeptime(triggers, **options)
    return covey.Group("w", pattern, members or [says("a"), says("b")], store=store), sent


async def watch(group, minutes, *steps):
    """Each step is a minute, and what to do then."""

    async def at(minute, step):
        await asyncio.sleep(minute * MINUTE)
        if asyncio.iscoroutine(started := step()):
            await started

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(minutes * MINUTE):
            await asyncio.gather(group.watch(), *(at(*step) for step in steps))


def minutes(sent):
    return [minute for minute, _ in sent]


def test_ninety_quiet_minutes_wake_an_agent_once_even_across_a_restart(tmp_path):
    clock, heard, store = VirtualClock(), [], tmp_path / "s.db"
    quiet = trigger("time_elapsed", duration=5400)
    group, sent = watcher(quiet, members=[scripted("a", "Take a break.", heard=heard)], store=store)
    clock.run(watch(group, 600))
    assert [(minute, notice.text) for minute, notice in sent] == [(90, "Take a break.")]
    assert len(heard) == 1

    group, sent = watcher(quiet, store=store)
    chat = covey.Group("chat", covey.RoundRobin(), [says("c")], store=store)
    clock.run(watch(group, 600, (205, lambda: chat.run("back"))))
    assert minutes(sent) == [900]


def test_a_metric_fires_as_it_crosses_and_members_rotate():
    group, sent = watcher(trigger("metric_threshold", metric="load", threshold=5))
    reports = [(5, 5), (15, 9), (25, 12), (35, 1), (45, 6)]
    run(watch(group, 100, *((m, lambda v=v: group.report_metric("load", v)) for m, v in reports)))
    assert [(minute, notice.agent) for minute, notice in sent] == [(20, "a"), (50, "b")]


def test_activity_fires_by_count_or_by_time_and_never_by_itself():
    group, sent = watcher(
        trigger("constellation_activity", message_threshold=3, time_threshold=3600)
    )
    run(watch(group, 500, *((minute, lambda: group.run("hi")) for minute in (1, 2, 13, 25))))
    assert minutes(sent) == [20, 80]


def test_a_pattern_is_found_in_watched_groups_and_at_once_in_its_own(tmp_path):
    store = tmp_path / "s.db"
    group, sent = watcher(
        trigger("pattern_detected", pattern_name="stuck"), store=store, watches=["x"]
    )
    group.pattern.register_pattern("stuck", r"\bstuck\b")
    x, y = (covey.Group(name, covey.RoundRobin(), [says("c")], store=store) for name in "xy")
    steps = [
        (1, lambda: x.run("fine")),
        (11, lambda: y.run("stuck")),
        (33, lambda: group.run("stuck")),
    ]
    run(watch(group, 100, *steps, (21, lambda: x.run("I am STUCK", conversation="c"))))
    assert minutes(sent) == [30, 33]
    assert "I am STUCK" in sent[0][1].text
    assert group.forget("c").runs == 2
    assert run(group.run("hello")).responses == []


def test_evaluators_fire_once_a_reason_by_priority_and_a_broken_one_stops_nothing(caplog):
    async def disk(check):
        return check.metrics.get("disk") and f"disk {check.metrics['disk']:g} is full"

    group, sent = watcher(
        trigger("custom", "broken", evaluator="broken"),
        trigger("custom", "disk", "low", evaluator="disk"),
        trigger("time_elapsed", "quiet", "critical", duration=1200),
        evaluators={"disk": disk, "broken": lambda check: 1 / 0},
        intervention_agent="b",
    )
    run(watch(group, 99, *((m, lambda m=m: group.report_metric("disk", m)) for m in (15, 55))))
    assert [(m, n.agent, n.priority, n.triggers) for m, n in sent] == [
        (20, "b", "critical", ["quiet", "disk"]),
        (60, "b", "low", ["disk"]),
    ]
    assert 'trigger "broken": ZeroDivisionError' in caplog.text


def test_a_failed_intervention_is_tried_again_and_the_terminal_is_the_default(capsys):
    tries = []

    @covey.agent
    async def shaky(ctx, message):
        tries.append(1)
        return "Drink water." if len(tries) > 1 else 1 / 0

    group, _ = watcher(trigger("time_elapsed", duration=60), members=[shaky], notify="terminal")
    run(watch(group, 100))
    assert capsys.readouterr().out == "[w] Drink water.\n"


def test_a_webhook_is_tried_again_with_the_same_key():
    posts = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.append((self.headers["Idempotency-Key"], body["text"]))
            self.send_response(503 if len(posts) == 1 else 204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        group, _ = watcher(
            trigger("time_elapsed", duration=60), members=[says("a", "Hi")], notify=url
        )
        run(watch(group, 100))
        server.shutdown()
    assert posts == [(posts[0][0], "Hi")] * 2


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (trigger("time_elapse", duration=1), 'Did you mean "time_elapsed"'),
        (trigger("time_elapsed", duration="90m"), "number of seconds"),
        (trigger("threshold_exceeded", metric="m"), "needs threshold"),
        (trigger("custom", evaluator="nobody"), '"nobody" is not among the evaluators'),
    ],
)
def test_a_mistake_in_a_trigger_is_named(given, said):
    with pytest.raises(covey.UsageError, match=said):
        run(watcher(given)[0].watch())


def test_a_metric_that_nothing_reads_is_refused():
    group, _ = watcher(trigger("threshold_exceeded", metric="load", threshold=1))
    with pytest.raises(covey.UsageError, match='Did you mean "load"'):
        group.report_metric("laod", 2)
    with pytest.raises(covey.UsageError, match="only the Sleeptime pattern"):
        covey.Group("g", covey.RoundRobin(), [says("a")]).report_metric("load", 2)
