const AT_A_TIME = 10;
const survivors = html("section.card");
const filters = [];

const missedIn = (tally) => tally.survived - tally.excused;

function blindSpots(by) {
  const share = (tally) => missedIn(tally) / Math.max(tally.mutants, 1);
  const bars = data[by]
    .filter(([, tally]) => tally.mutants)
    .toSorted(([, a], [, b]) => share(b) - share(a) || b.mutants - a.mutants)
    .map(([name, tally]) => {
      const parts = { bad: missedIn(tally), warn: tally.errors, other: tally.excused, quiet: tally.killed };
      const button = html(
        "button.bar",
        { "aria-pressed": false, onclick: () => filter(button, by, name) },
        html("span", name),
        html("span.number.soft", `${number(missedIn(tally))} of ${number(tally.mutants)} missed`),
        track(...Object.entries(parts).map(([tone, count]) => [tone, count / tally.mutants])),
      );
      filters.push(button);
      return button;
    });
  const untested = data.untested[by] ?? [];
  return card(
    `By ${by}`,
    bars.length ? html("div.bars", bars) : html("p.soft", `No mutant concerns any one ${by}.`),
    untested.length > 0 && notice("warn", `In no case: ${untested.join(", ")}`),
  );
}

function filter(button, by, name) {
  const on = button.getAttribute("aria-pressed") === "false";
  for (const other of filters) other.setAttribute("aria-pressed", on && other === button);
  if (on) listSurvivors(`Missed, in the ${by} ${name}`, data.survivors.filter((each) => each[by] === name));
  else listSurvivors();
  if (on) survivors.scrollIntoView({ block: "start" });
}

function listSurvivors(title = "Missed", chosen = data.survivors, most = AT_A_TIME) {
  const rows = chosen
    .slice(0, most)
    .map((each) => [
      badge(each.severity === "critical" ? "bad" : "plain", each.severity),
      [each.description, html("div.soft", html("code", each.id))],
      each.category,
      each.agent,
      each.tool,
    ]);
  const onclick = () => {
    listSurvivors(title, chosen, most * 4);
    survivors.querySelector("button")?.focus({ preventScroll: true });
  };
  fill(
    survivors,
    html("div.line", html("h2", title), html("span.soft", { role: "status" }, counted(chosen.length, "mutant"))),
    data.missed > data.survivors.length &&
      notice("plain", `This page holds ${number(data.survivors.length)} of ${number(data.missed)}. The JSON report has all.`),
    rows.length > 0 && table(["severity", "the planted fault", "category", "agent", "tool"], rows),
    chosen.length > most && html("p", html("button", { onclick }, "Show more")),
  );
}

const { summary, gate } = data;
const interval = summary.kill_rate_interval;
listSurvivors();
show(
  {
    command: "audit",
    title: data.subject,
    verdict: gate.passed ? badge("good", "the gate passes") : badge("bad", "the gate fails"),
    about: `The evaluator noticed ${number(summary.killed)} of ${counted(summary.mutants, "planted fault")}, in ${counted(summary.cases, "case")}.`,
  },
  figures(
    [`kill rate (${percent(data.needed)} is needed)`, percent(summary.kill_rate)],
    interval && ["95% interval of the sample", interval.map(percent).join(" to ")],
    ["missed", number(data.missed)],
    ["critical and missed", number(summary.critical_survivors)],
    ["errors", number(summary.errors)],
    ["false alarms", percent(summary.false_alarm_rate)],
  ),
  gate.failures.length > 0 && html("div.notice.bad", list(gate.failures)),
  data.warnings.map((warning) => notice("warn", warning)),
  html(
    "div.line",
    html("h2", "Blind spots"),
    legend(
      [swatch("solid.bad"), "missed"],
      summary.errors > 0 && [swatch("solid.warn"), "error"],
      summary.excused > 0 && [swatch("solid.other"), "equivalent or waived"],
      [swatch("solid.quiet"), "noticed"],
    ),
    data.missed > 0 && html("span.legend", "Choose one to list what was missed there."),
  ),
  html("div.columns", ["category", "agent", "tool"].map(blindSpots)),
  data.missed > 0 && survivors,
  data.advice.length > 0 &&
    card("What would catch them", table(["category", "remedy"], data.advice.map(([name, remedies]) => [name, list(remedies)]))),
);
