"""The console in Chromium, against `covey serve` behind its token. The model is scripted."""

import os
import re
import subprocess
import sys

import httpx2
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect
from ports import free_port
from support import COVEY, wait_until

TOKEN = "t" * 32
MARKUP = '<img src=x onerror="alert(1)">'
DESK = """
import asyncio, pathlib, covey
from covey.testing import ScriptedModel, call

@covey.tool(side_effecting=True, approval=True)
def refund(charge: int, amount: int) -> str:
    with open("ledger", "a") as file:
        print(charge, amount, file=file)
    return f"Refunded {amount}."

@covey.tool
async def hold() -> str:
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.05)
    return "Released."

def reply(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    if last.text == "hold":
        return call("hold")
    return call("refund", charge=2**62 + 1, amount=80) if "Refund" in last.text else "Hello."

model = ScriptedModel(reply)
clerk = covey.Agent("clerk", model=model, instructions="Be fair.", tools=[refund, hold])
desk = covey.Group("desk", covey.Pipeline(["clerk"]), [clerk])
"""


class Served:
    def __init__(self, folder):
        (folder / "desk.py").write_text(DESK)
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx2.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60
        )
        self.spawn()

    def spawn(self):
        command = [*COVEY, "serve", "desk:desk", "--port", str(self.port)]
        with (self.folder / "out").open("w") as out:
            env = {**os.environ, "COVEY_TOKEN": TOKEN}
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=out, stderr=out
            )
        wait_until(lambda: "Serving" in (self.folder / "out").read_text())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def start(self, run_id, message, wait="true"):
        body = {"group": "desk", "message": message, "run_id": run_id}
        self.http.post(f"/runs?wait={wait}", json=body).raise_for_status()

    def ledger(self):
        return (self.folder / "ledger").read_text().splitlines()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    made = Served(tmp_path_factory.mktemp("console"))
    yield made
    made.http.close()
    made.kill()
    assert "Traceback" not in (made.folder / "out").read_text()


@pytest.fixture
def console(new_context, served):
    """Signs in by keyboard. No page may raise an error, or ask another host for anything."""
    trouble = []

    def sign_in(view=""):
        page = new_context().new_page()
        page.on("pageerror", lambda error: trouble.append(error.stack))
        page.on("request", lambda sent: sent.url.startswith(served.url) or trouble.append(sent.url))
        assert page.goto(f"{served.url}/console#/{view}").status == 401
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(f"{TOKEN}\n")
        expect(page.get_by_label("Token")).to_be_hidden()
        return page

    yield sign_in
    assert not trouble


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(60):
        if target.evaluate("node => node === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {target}")


def press(page, target):
    tab_to(page, target)
    page.keyboard.press("Enter")


def look_over(page, name):
    """Light on a desk and dark on a phone. With COVEY_SCREENSHOTS, each is saved in that folder."""
    for scheme, width in (("dark", 360), ("light", 1280)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(f"() => document.documentElement.scrollWidth <= {width}")
        if folder := os.environ.get("COVEY_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=True)
        found = Axe().run(page).response["violations"]
        assert [(each["id"], each["nodes"][0]["html"]) for each in found] == []
    assert page.locator("main img").count() == 0


@pytest.mark.slow
def test_from_a_message_to_an_edited_approval_its_prompt_and_a_fork_by_keyboard(console, served):
    page = console("talk")
    tab_to(page, page.get_by_label("Message", exact=True))
    page.keyboard.type(f"Refund {MARKUP}\n")
    expect(page.get_by_role("log")).to_contain_text(MARKUP)
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
    look_over(page, "talk")

    press(page, page.get_by_role("link", name="Inbox"))
    expect(page.locator("h1")).to_have_text("Inbox")
    tab_to(page, box := page.get_by_label("Arguments"))
    look_over(page, "inbox")
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(box.input_value().replace(": 80", ": 50"))
    press(page, page.get_by_role("button", name="Approve"))
    expect(page.locator("article")).to_contain_text("Your answer is recorded.")

    press(page, page.locator("article a"))
    expect(page.locator("h1 + span")).to_have_text("completed")
    assert served.ledger() == [f"{2**62 + 1} 50"]
    press(page, page.locator("summary", has_text="scripted:model").first)
    expect(page.locator("details[open]")).to_contain_text(
        re.compile(f"Be fair.*{re.escape(MARKUP)}")
    )
    expect(page.locator(".transcript")).to_contain_text("a person approved it, with")
    look_over(page, "run")

    press(page, page.get_by_role("button", name="Graph"))
    press(page, page.get_by_role("button", name="Fork from here"))
    expect(page.locator(".notice.fork").first).to_contain_text("A fork of")
    expect(page.locator("h1 + span")).to_have_text("completed")
    assert len(served.ledger()) == 1
    press(page, page.get_by_role("button", name="Graph"))
    expect(page.locator(".event.fork")).to_be_visible()
    look_over(page, "fork")

    served.start("other", "Good day")
    press(page, page.get_by_role("link", name="Runs"))
    expect(page.locator("tbody tr")).to_have_count(3)
    look_over(page, "runs")
    tab_to(page, page.get_by_label("Search"))
    page.keyboard.type("good DAY\n")
    expect(page.locator("tbody a")).to_have_text(["other"])


def test_the_second_person_is_told_that_it_is_answered(console, served):
    served.start("a/b ü", "Refund it")
    first, second = console("inbox"), console("inbox")
    for page in (first, second):
        expect(page.get_by_role("button", name="Approve")).to_be_visible()
    second.route("**/console/inbox*", lambda route: route.abort())  # so that it has not heard
    first.get_by_label("Your name").fill("dana")
    first.get_by_role("button", name="Deny").click()
    expect(first.locator("article")).to_contain_text("Your answer is recorded.")
    second.get_by_role("button", name="Approve").click()
    expect(second.locator("article")).to_contain_text("answered already: dana denied it")


def test_a_live_run_catches_up_after_a_restart(console, served):
    served.start("held", "hold", wait="false")
    page = console("run/held")
    expect(page.locator(".said")).to_contain_text("[calls hold]")
    served.kill()
    expect(page.get_by_text("The server does not answer")).to_be_visible()
    (served.folder / "go").touch()
    served.spawn()
    expect(page.locator("h1 + span")).to_have_text("completed")
    expect(page.locator(".transcript")).to_contain_text(re.compile("been interrupted.*Released"))
    expect(page.get_by_text("The server does not answer")).to_be_hidden()


def test_a_run_is_cancelled(console, served):
    served.start("unwanted", "Refund it")
    page = console("run/unwanted")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel run").click()
    expect(page.locator("article")).to_contain_text("the run is cancelled")


SITE = """
import sys, covey, uvicorn
from starlette.applications import Starlette
from desk import desk

def auth(request):
    name = request.cookies.get("who")
    return name and covey.serve.Caller(name, operator=name == "dana")

site = Starlette()
site.mount("/my agents", covey.serve.app([desk], auth=auth))
uvicorn.run(site, port=int(sys.argv[1]))
"""


def test_under_a_prefix_and_behind_a_login(new_context, served):
    port, context = free_port(), new_context()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-c", SITE, str(port)]
    with subprocess.Popen(command, cwd=served.folder, stderr=subprocess.PIPE, text=True) as site:
        try:
            assert any("running on" in line for line in site.stderr)
            page = context.new_page()
            context.add_cookies([{"name": "who", "value": "ann", "url": url}])
            assert page.goto(f"{url}/my%20agents/console").status == 403
            expect(page.get_by_text("The console is for operators")).to_be_visible()
            context.add_cookies([{"name": "who", "value": "dana", "url": url}])
            page.get_by_role("link", name="Talk").click()
            page.get_by_label("Message", exact=True).fill("Refund it")
            page.get_by_role("button", name="Send").click()
            page.get_by_role("button", name="Deny").click()
            page.locator("article a").click()
            expect(page.locator(".transcript")).to_contain_text("dana denied it")
        finally:
            site.kill()


def test_other_origins_are_refused_and_it_cannot_be_framed(served):
    for path in ("/console", "/console/inbox", "/runs"):
        assert served.http.get(path, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
    headers = served.http.get("/console").headers
    assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
    assert headers["X-Frame-Options"] == "DENY"
