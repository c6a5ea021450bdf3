// In a very long run, things are found by the graph's search.
const isLong = data.graph.rows.length > 1000;
const transcript = new Transcript((call) => data.prompts[call].map((part) => data.texts[part]), isLong ? 0 : undefined);
transcript.show(data);
show(
  { command: "runs show", title: data.id, verdict: verdictOf(data.status, data.violations.length), about: aboutRun(data) },
  runSummary(data),
  data.pending.map((request) => notice("warn", html("b", "For a person. "), request)),
  html("section.card", { "aria-label": "The causal graph" }, graph(data.graph)),
  interruptions(data),
  card("Transcript", transcript.node),
  byAgent(data),
);
