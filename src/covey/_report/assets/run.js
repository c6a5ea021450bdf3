const RUN_TONES = { completed: "good", failed: "bad", cancelled: "plain" };

function agents() {
  const { lanes, rows } = data.graph;
  const turns = lanes.map(() => []);
  for (const row of rows) if (row.kind === "agent_result") turns[row.lane].push(row.took);
  const mean = (values = []) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
  return table(
    ["agent", "turns", "mean turn", "requests", "tokens in", "tokens out", "cost"],
    data.usage.map(([name, used]) => [
      html("b.toned", { style: colour(Math.max(0, lanes.indexOf(name))) }, name),
      number(used.turns ?? 0),
      seconds(mean(turns[lanes.indexOf(name)])),
      ...[used.requests, used.input_tokens, used.output_tokens].map((count) => number(count ?? 0)),
      dollars(used.cost ?? 0),
    ]),
    1,
  );
}

show(
  {
    command: "runs show",
    title: data.id,
    verdict: badge(RUN_TONES[data.status] ?? "warn", data.status),
    about: [
      `The group ${data.group}, started ${new Date(1000 * data.started).toLocaleString()}.`,
      data.scripted && " The model here is scripted: its replies are written beforehand.",
    ],
  },
  figures(
    ["time", seconds(largest(data.graph.rows.map((row) => row.at)))],
    ["events", number(data.graph.rows.length)],
    ["turns", number(data.total.turns ?? 0)],
    ["tokens", number(tokens(data.total))],
    ["cost", dollars(data.total.cost ?? 0)],
  ),
  data.error && notice("bad", data.error),
  data.violations.map((broken) => notice("bad", html("b", "Contract broken. "), broken)),
  data.pending.map((request) => notice("warn", html("b", "For a person. "), request)),
  html("section.card", { "aria-label": "The causal graph" }, graph(data.graph)),
  data.usage.length > 0 && card("By agent", agents()),
);
