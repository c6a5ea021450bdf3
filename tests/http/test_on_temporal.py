"""A served group whose runs live in Temporal, with a remote member."""

import os
import subprocess

from support import COVEY


def test_a_served_group_on_temporal_asks_a_remote_member(temporal_address, server, serve):
    front = serve(
        file=f"""
        runtime = {{ temporal = "{temporal_address}", task_queue = "served-{os.getpid()}" }}
        [[groups]]
        name = "desk"
        pattern = "round_robin"
        members = [{{ name = "far", url = "{server.url}/a2a/desk" }}]
        """
    )
    with subprocess.Popen([*COVEY, "worker"], cwd=front.folder, stdout=subprocess.PIPE) as worker:
        try:
            assert b"Serving desk" in worker.stdout.readline()
            waiting = front.ready().start("ask", wait="true").json()
            assert waiting["pending"][0]["text"] == "Who is it?"
            path = f"/runs/{waiting['run_id']}/resolve?wait=true"
            assert front.http.post(path, json={"answer": "Zoë"}).json()["output"] == "hello Zoë"

            run_id = front.start("hold temporal").json()["run_id"]
            front.kill()
            front.spawn().ready()
            events = []
            for _, event in front.events(run_id):
                events.append(event)
                if event["type"] == "started" and event["resumed"]:
                    server.release("hold temporal")
            assert [each["type"] for each in events[-2:]] == ["agent_completed", "complete"]
            assert events[-1]["result"]["output"] == "done hold temporal"
            assert server.noted("hold temporal") == 1
        finally:
            worker.kill()
