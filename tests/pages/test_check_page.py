"""The page of `covey check`, in a real browser."""

import json

from playwright.sync_api import expect
from support import covey_command

MARKUP = "</script><img src=x onerror=alert(1)>"


def transcript(name, refunds):
    messages = [{"role": "user", "content": f"Refund ch_1. {MARKUP}"}]
    for n in range(refunds):
        use = {"type": "tool_use", "id": f"c{n}", "name": "refund", "input": {"charge": "ch_1"}}
        result = {"type": "tool_result", "tool_use_id": f"c{n}", "content": f"payment {n + 1}"}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return {"id": name, "messages": [*messages, {"role": "assistant", "content": "Refunded."}]}


def test_a_finding_is_marked_on_its_runs_graph(visit, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([transcript("once", 1), transcript("twice", 2)]))
    case = {"case_id": "silent", "input": "Hi", "actual_output": ""}
    (tmp_path / "s.json").write_text(json.dumps({"schema_version": "1.0", "cases": [case]}))
    flags = "--side-effecting", "refund", "--html", "page.html"
    assert covey_command("check", "t.json", "s.json", *flags, cwd=tmp_path).returncode == 1
    page = visit(tmp_path / "page.html")
    expect(page.locator(".event.broke")).to_contain_text("payment 2")
    expect(page.locator("main")).to_contain_text("Read 3 runs, 2 agents and 3 calls")
    expect(page.locator("main")).to_contain_text("the tools offered to assistant were not recorded")
    page.locator("nav select").select_option(index=1)
    expect(page.locator(".event.broke")).to_have_count(1)
    page.locator("nav select").select_option(index=2)
    expect(page.locator(".event.broke")).to_have_count(0)
    expect(page.locator("main")).to_contain_text(MARKUP)
