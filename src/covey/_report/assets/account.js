// The parts of a run that its page and the console share: verdict, figures and transcript.

const RUN_TONES = { completed: "good", failed: "bad", cancelled: "plain", running: "accent", queued: "accent" };
const MOMENT_TONES = { wait: "warn", answer: "good", timeout: "bad", failure: "bad", fork: "fork" };
const AFTER_A_TRY = { retry: "it was tried again", fallback: "the next model was tried", gave_up: "it was given up" };
const ENTRIES_AT_A_TIME = 80;

const when = (time) => (time == null ? "not recorded" : new Date(1000 * time).toLocaleString());
const verdictOf = (status, violations) =>
  violations ? badge("bad", `${status}, contract broken`) : badge(RUN_TONES[status] ?? "warn", status);

const aboutRun = (run) => [
  `The group ${run.group}, started ${when(run.started)}.`,
  run.conversation != null && ` In the conversation ${run.conversation}.`,
  run.scripted && " The model here is scripted: its replies are written beforehand.",
];

// `name` draws the id of another run.
const runSummary = (run, name = (id) => html("b", id)) => [
  figures(
    ["time", seconds(largest(run.graph.rows.map((row) => row.at)))],
    ["events", number(run.graph.rows.length)],
    ["turns", number(run.total.turns ?? 0)],
    ["tokens", number(tokens(run.total))],
    ["cost", run.cost],
  ),
  run.error && notice("bad", run.error),
  run.violations.map((broken) => notice("bad", html("b", "Contract broken. "), broken)),
  run.fork && notice("fork", "A fork of ", name(run.fork.parent), `. It ${run.fork.parts ?? "has kept every step"}.`),
  run.not_recorded && notice("plain", run.not_recorded),
];

function byAgent(run) {
  const { lanes, rows } = run.graph;
  const turns = lanes.map(() => []);
  for (const row of rows) if (row.kind === "agent_result") turns[row.lane].push(row.took);
  const mean = (values = []) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
  const cells = ([name, used, cost]) => [
    html("b.toned", { style: colour(Math.max(0, lanes.indexOf(name))) }, name),
    number(used.turns ?? 0),
    seconds(mean(turns[lanes.indexOf(name)])),
    ...[used.requests, used.input_tokens, used.output_tokens].map((count) => number(count ?? 0)),
    cost,
  ];
  const columns = ["agent", "turns", "mean turn", "requests", "tokens in", "tokens out", "cost"];
  return run.usage.length > 0 && card("By agent", table(columns, run.usage.map(cells), 1));
}

function interruptions(run) {
  const all = run.moments.filter((moment) => moment.kind !== "fork");
  const cells = (moment) => [badge(MOMENT_TONES[moment.kind] ?? "plain", moment.kind), moment.text, moment.agent, when(moment.time)];
  return (
    all.length > 0 &&
    card(
      "Waits, timeouts, restarts and guardrails",
      table(["what", "detail", "agent", "when"], all.slice(0, ENTRIES_AT_A_TIME).map(cells)),
      all.length > ENTRIES_AT_A_TIME && html("p.soft", `The transcript has all ${number(all.length)}.`),
    )
  );
}

// Events, model calls and moments in the order in which they came. `promptOf` gives a call's texts.
class Transcript {
  constructor(promptOf, most = ENTRIES_AT_A_TIME) {
    Object.assign(this, { promptOf, most });
    this.list = html("ol.transcript");
    const onclick = () => {
      this.most = 4 * this.most || ENTRIES_AT_A_TIME;
      this.show(this.run);
    };
    this.more = html("button", { onclick });
    this.node = html("div.stack", this.list, html("p", this.more));
  }

  show(run) {
    this.run = run;
    const { rows, lanes } = run.graph;
    const entries = [
      ...run.moments.filter((moment) => !moment.event || moment.kind === "fork").map((moment) => ({ at: moment.position, moment })),
      ...run.calls.map((call, index) => ({ at: call.position, call, index })),
      ...rows.map(({ lane, caption, fields, status }, at) => ({ at, row: { agent: lanes[lane], caption, fields, status } })),
    ].toSorted((a, b) => a.at - b.at || this.rank(a) - this.rank(b));
    setText(this.more, this.most ? "Show more" : "Show the transcript");
    this.more.hidden = entries.length <= this.most;
    reconcile(this.list, entries.slice(0, this.most), (entry) => html("li", this.entry(entry)));
  }

  // Between two events, things are in the order of their times.
  rank({ moment, call }) {
    return moment ? (moment.kind === "fork" ? 0 : (moment.time ?? 0)) : call ? (call.started ?? 0) : Number.MAX_VALUE;
  }

  who(name) {
    return name && html("b.toned", { style: colour(Math.max(0, this.run.graph.lanes.indexOf(name))) }, name);
  }

  entry({ row, call, index, moment }) {
    if (moment) {
      return html("p.moment", badge(MOMENT_TONES[moment.kind] ?? "plain", moment.kind), this.who(moment.agent), html("span", moment.text));
    }
    if (row) {
      const caption = html(row.status === "ok" ? "span" : `span.toned.${STATUS_TONES[row.status]}`, row.caption);
      return this.opening([this.who(row.agent), caption], () => row.fields);
    }
    const facts = [
      call.tokens && `${number(call.tokens[0])} in, ${number(call.tokens[1])} out`,
      call.cost && `cost ${call.cost}`,
      !call.kept && call.seconds != null && seconds(call.seconds),
    ];
    const summary = [
      badge("accent", "model"),
      this.who(call.agent),
      html("code", call.model),
      call.kept && badge("plain", "kept"),
      call.status !== "ok" && badge("bad", call.status),
      call.tries.length > 0 && badge("warn", `${number(call.tries.length)} failed`),
      html("span.soft", present(facts).join(" · ")),
    ];
    const tries = call.tries.map((tried) => [`${tried.code}, so ${AFTER_A_TRY[tried.then]}`, tried.error]);
    return this.opening(summary, async () => [...tries, ...(await this.promptOf(index))]);
  }

  // Its texts are drawn, and in the console fetched, only when it is opened.
  opening(summary, texts) {
    const body = html("dl.texts");
    const ontoggle = async ({ target }) => {
      if (!target.open) return;
      try {
        fill(body, (await texts()).map(([heading, text]) => [html("dt", heading), html("dd", html("pre", text))]));
      } catch (error) {
        fill(body, html("dt", "It could not be read"), html("dd", error.message));
      }
    };
    return html("details", { ontoggle }, html("summary", summary), body);
  }
}
