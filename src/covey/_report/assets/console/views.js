// Each view takes the address's details and a signal that ends it, and gives its title and its parts.

const STATUSES = ["running", "interrupted", "waiting", "completed", "failed", "cancelled"];
const MESSAGE_CHARS = 120;
const problemsBox = () => html("div", { role: "alert" });
const heading = (text, ...beside) => html("div.line", html("h1", { tabindex: -1 }, text), beside);
const query = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value));
const shortened = (text) => (text.length > MESSAGE_CHARS ? `${text.slice(0, MESSAGE_CHARS)}…` : text);
const newName = (kind) => `${kind}-${[...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;

function menu(name, options, chosen, any) {
  const node = html("select", { name }, any && html("option", { value: "" }, any), options.map((value) => html("option", { value }, value)));
  if (chosen) node.value = chosen;
  return node;
}

function textBox(name, value, type = "text") {
  const node = html("input", { name, type, autocomplete: "off" });
  node.value = value ?? "";
  return node;
}

function runsView({ params, groups }, signal) {
  const [problems, count] = [problemsBox(), html("p.soft", { role: "status" })];
  const columns = ["run", "status", "group", "conversation", "message", "cost", "started"];
  const listed = table(columns, []);
  const cells = (run) => [
    [runLink(run.run_id), run.forked_from != null && [" ", badge("fork", "fork")]],
    [verdictOf(run.status, run.violations), html("div.soft", run.error_code ?? run.pending.map((each) => present([each.kind, each.tool]).join(" of ")).join(", "))],
    run.group,
    run.conversation,
    shortened(run.message),
    run.cost_text,
    when(run.started),
  ];
  let wanted = Object.fromEntries(params);
  const [newest, older] = [html("a", "Newest"), html("a", "Older")];
  const look = async () => {
    const asked = wanted;
    const { runs, next } = await read(`runs?${query(asked)}`, signal);
    if (asked !== wanted) return;
    reconcile(listed.querySelector("tbody"), runs, (run) => tableRow(columns, cells(run)));
    listed.hidden = runs.length === 0;
    const none = next ? "None of the latest runs fits. Older ones may." : "No run fits.";
    setText(count, runs.length ? `${counted(runs.length, "run")}${next ? ", and older ones" : ""}.` : none);
    Object.assign(newest, { hidden: !asked.cursor, href: `#/runs?${query({ ...asked, cursor: "" })}` });
    Object.assign(older, { hidden: !next, href: `#/runs?${query({ ...asked, cursor: next })}` });
  };
  const again = keepLooking(signal, look, problems);
  const filter = (event) => {
    event.preventDefault();
    wanted = Object.fromEntries(new FormData(form));
    history.replaceState(null, "", `#/runs?${query(wanted)}`);
    again();
  };
  const names = [...new Set(present([groups, wanted.group]))];
  const form = html(
    "form.line.filters",
    { role: "search", onsubmit: filter, onchange: filter },
    field("Group", menu("group", names, wanted.group, "any")),
    field("Status", menu("status", STATUSES, wanted.status, "any")),
    field("Conversation", textBox("conversation", wanted.conversation)),
    field("Search", textBox("search", wanted.search, "search")),
    html("button", "Find"),
  );
  newest.hidden = older.hidden = true;
  return ["Runs", heading("Runs"), form, problems, html("section.card", listed, html("div.line", count, newest, older))];
}

function inboxView({ params }, signal) {
  const [problems, count, older] = [problemsBox(), html("p.soft", { role: "status" }), html("a", { hidden: "" }, "Older requests")];
  const requests = new Requests(() => again());
  const look = async () => {
    const page = await read(`console/inbox?${params}`, signal);
    setText(count, page.requests.length ? `${counted(page.requests.length, "request")}${page.next ? ", and older ones" : ""}.` : "Nothing waits.");
    Object.assign(older, { hidden: !page.next, href: `#/inbox?cursor=${page.next}` });
    await requests.show(page.requests);
  };
  const again = keepLooking(signal, look, problems);
  return ["Inbox", heading("Inbox"), count, problems, requests.node, html("p", older)];
}

// Cancel, resume and fork. The buttons stay as the run changes, so that none loses the focus.
class RunActions {
  constructor(id, onDone) {
    Object.assign(this, { id, onDone });
    this.outcome = problemsBox();
    const button = (label, onclick) => html("button", { hidden: "", onclick }, label);
    this.resume = button("Resume", () => this.act("resume", { allow_changed: this.run.changed }));
    this.cancel = button("Cancel run", () => confirm("End this run for good? It cannot be resumed.") && this.act("cancel", {}));
    this.forkAll = button("Fork", () => this.fork(null));
    this.node = html("div.line", this.resume, this.forkAll, this.cancel);
  }

  show(run) {
    this.run = run;
    this.resume.hidden = !["failed", "interrupted"].includes(run.status);
    setText(this.resume, run.changed ? "Resume under today's definition" : "Resume");
    this.cancel.hidden = ["completed", "cancelled"].includes(run.status);
    this.forkAll.hidden = false;
  }

  async fork(at) {
    const made = await this.act("fork", { at });
    if (made) location.hash = `#/run/${escaped(made.run_id)}`;
  }

  async act(verb, body) {
    if (this.busy) return;
    this.busy = true;
    try {
      const done = await post(`runs/${escaped(this.id)}/${verb}`, body);
      fill(this.outcome);
      this.onDone();
      return done;
    } catch (error) {
      fill(this.outcome, notice("bad", error.message));
    } finally {
      this.busy = false;
    }
  }
}

function runView({ name: id }, signal) {
  const path = `console/runs/${escaped(id)}`;
  const [problems, verdict, about] = [problemsBox(), html("span", { role: "status" }), html("p.soft")];
  const [top, bottom, picture] = [html("div.stack"), html("div.stack"), html("div")];
  const transcript = new Transcript((call) => read(`${path}?call=${call}`, signal));
  const [requests, actions] = [new Requests(() => again()), new RunActions(id, () => again())];
  const underWay = new UnderWay(id, signal, () => again());
  const forkHere = (row) => html("p", html("button", { onclick: () => actions.fork(row.id) }, "Fork from here"));
  let [run, version, drawn, drawnFrom] = [null, "", null, ""];

  function drawGraph() {
    const source = JSON.stringify(run.graph);
    if (picture.hidden || source === drawnFrom || !run.graph.rows.length) return;
    const [before, hadFocus] = [drawn, picture.contains(document.activeElement)];
    const scrolled = before?.events.scrollTop;
    [drawn, drawnFrom] = [new Graph(JSON.parse(source), null, forkHere), source];
    fill(picture, drawn.node);
    if (!before) return;
    drawn.events.scrollTop = scrolled;
    drawn.select(Math.min(before.selected, drawn.rows.length - 1));
    if (hadFocus) drawn.events.focus({ preventScroll: true });
  }

  const look = async () => {
    const response = await send(path, { signal, headers: { "If-None-Match": version } });
    if (response.status !== 304) {
      [run, version] = [await response.json(), response.headers.get("ETag")];
      reconcile(verdict, [[run.status, run.violations.length]], (state) => verdictOf(...state));
      fill(about, aboutRun(run));
      fill(top, runSummary(run, runLink), run.status !== "waiting" && run.pending.map((doubt) => notice("warn", doubt)));
      fill(bottom, interruptions(run), byAgent(run));
      actions.show(run);
      transcript.show(run);
      drawGraph();
    }
    if (run.status === "running") underWay.follow();
    else underWay.stop();
    await requests.show(run.requests);
  };
  const again = keepLooking(signal, look, problems);

  const choose = (chosen) => {
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === chosen));
    [transcript.node.hidden, picture.hidden] = [chosen !== 0, chosen !== 1];
    if (run) drawGraph();
  };
  const tabs = ["Transcript", "Graph"].map((label, index) => html("button", { onclick: () => choose(index) }, label));
  choose(0);
  const record = card("What happened", html("div.line", tabs), transcript.node, picture, underWay.node);
  return [id, html("div.stack.tight", heading(id, verdict), about), actions.node, actions.outcome, problems, top, requests.node, record, bottom];
}

function talkView({ params, groups }, signal) {
  const [problems, refusal, latest] = [problemsBox(), problemsBox(), html("p.line")];
  const [said, now] = [html("div.stack", { role: "log", "aria-label": "The conversation" }), html("div")];
  const group = menu("group", groups, params.get("group"));
  const conversation = textBox("conversation", params.get("conversation") ?? newName("console"));
  conversation.required = true;
  const box = html("textarea", { rows: 3, required: "" });
  const requests = new Requests(() => again());
  const place = () => ({ group: group.value, conversation: conversation.value });
  let [where, underWay, unsent] = [place(), null, null];
  const message = (each) =>
    html(`div.bubble.${each.role}`, html("b", each.role === "user" ? "You" : each.agent), each.note && [" ", badge("warn", each.note)], html("p.said", each.text));

  const look = async () => {
    if (!where.conversation.trim()) return;
    const { runs } = await read(`runs?${query({ ...where, limit: 10 })}`, signal);
    const history = await read(`groups/${escaped(where.group)}/history/${escaped(where.conversation)}`, signal);
    reconcile(said, history.map((each, index) => ({ ...each, index })), message);
    const run = runs.find((each) => each.forked_from == null);
    const state = run ? [[run.run_id, run.status, run.violations]] : [];
    reconcile(latest, state, ([id, ...verdict]) => html("span", "The latest run: ", runLink(id), " ", verdictOf(...verdict)));
    if (run?.status === "running") {
      if (underWay?.id !== run.run_id) fill(now, (underWay = new UnderWay(run.run_id, signal, () => again())).node);
      underWay.follow();
    } else underWay?.stop();
    await requests.show(run?.status === "waiting" ? (await read(`console/runs/${escaped(run.run_id)}`, signal)).requests : []);
  };
  const again = keepLooking(signal, look, problems);
  const move = () => {
    where = place();
    history.replaceState(null, "", `#/talk?${query(where)}`);
    again();
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    move();
    // Sent again after a failure, the same message has the same id, and so starts one run.
    const text = JSON.stringify([where, box.value]);
    if (unsent?.text !== text) unsent = { text, id: newName("run") };
    try {
      await post("runs", { ...where, message: box.value, run_id: unsent.id });
      [unsent, box.value] = [null, ""];
      fill(refusal);
      again();
    } catch (error) {
      fill(refusal, notice("bad", error.message));
    }
  };
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  const form = html("form.stack", { onsubmit }, field("Message", box), html("p", html("button.primary", "Send")), refusal);
  const settings = html("div.line.filters", { onchange: move }, field("Group", group), field("Conversation", conversation));
  const caution = html("p.soft", "These are real runs: their tools act as they would for a customer.");
  return ["Talk", heading("Talk to a group"), caution, settings, problems, card("Messages", said, now, latest, requests.node, form)];
}
