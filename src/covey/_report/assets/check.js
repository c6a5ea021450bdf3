function outcomeOf(run) {
  if (run.findings.length) return ["bad", counted(run.findings.length, "finding")];
  if (run.unchecked.length) return [run.passed ? "warn" : "bad", "not fully checked"];
  return ["good", "passed"];
}

function runs() {
  const shown = html("section.card", { "aria-label": "The run's graph" });
  function choose(index) {
    const run = data.runs[index];
    fill(
      shown,
      html(
        "div.line",
        html("h2", run.id),
        badge(...outcomeOf(run)),
        run.status !== "completed" && badge("plain", run.status),
        html("span.soft", run.source),
      ),
      run.findings.map((finding) => notice("bad", finding)),
      run.notes.map((note) => notice("warn", `Note: ${note}`)),
      run.unchecked.length > 0 && notice("warn", `Could not be checked: ${run.unchecked.join(", ")}.`),
      run.reference && html("p.soft", `The nearest reference is ${run.reference}.`),
      graph(run.graph),
    );
  }
  choose(0);
  const names = data.runs.map((run) => `${outcomeOf(run)[1]}: ${run.id.slice(0, 16)}`);
  const rest = data.total - data.runs.length;
  const chooser = html(
    "nav.line",
    { "aria-label": "Runs" },
    choice("Run", names, choose),
    rest > 0 && html("span.soft", `${counted(rest, "more run")} are in the JSON report.`),
  );
  return [data.total > 1 && chooser, shown];
}

function coverage() {
  const states = ["checked", "unchecked", "not_applicable", "skipped"];
  const rows = data.rules.map(([name, runs]) => [name, ...states.map((state) => number(runs[state] ?? 0))]);
  return table(["rule", "checked", "could not be", "nothing to check", "skipped"], rows, 1);
}

show(
  {
    command: "check",
    title: data.subject,
    verdict: data.passed ? badge(data.partly ? "warn" : "good", "passed") : badge("bad", "failed"),
    about: data.read,
  },
  figures(["runs", number(data.total)], ["failed", number(data.failed)], ["not fully checked", number(data.partly)]),
  data.unknown_tools.map((sentence) => notice("warn", sentence)),
  runs(),
  card(
    "Runs covered by each rule",
    coverage(),
    data.gaps.map(([check, reason, fix, count]) =>
      notice("warn", html("b", `${check}, in ${counted(count, "run")}: `), `${reason}. To check it, ${fix}.`),
    ),
  ),
);
