const STORY_TONES = { fault: "warn", broke: "bad", fix: "good" };

function story({ story, again }) {
  const lines = story.map((line) => line.match(/^(?:(\w+):)? *(.*)$/s).slice(1));
  if (again) lines.push(["again", html("code", again)]);
  const label = (word) => (STORY_TONES[word] ? badge(STORY_TONES[word], word) : html("span.soft", word));
  return html("dl.story", lines.map(([word, text]) => [html("dt", label(word)), html("dd", text)]));
}

function failures() {
  const shown = html("section.card");
  const buttons = data.failures.map((failure, index) =>
    html("button", { onclick: () => choose(index) }, html("b", failure.check), ` in ${counted(failure.count, "seed")}`),
  );
  function choose(index) {
    const failure = data.failures[index];
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === index));
    const heading = html(
      "div.line",
      html("h2", failure.check),
      html("span.soft", `Met in ${counted(failure.count, "seed")}. This is seed ${failure.seed}, on virtual time.`),
      failure.misbehaviour && badge("plain", "takes a model that misbehaves"),
    );
    fill(shown, heading, graph(failure.graph, story(failure)));
  }
  choose(0);
  return [buttons.length > 1 && html("nav.line", { "aria-label": "Findings" }, buttons), shown];
}

function counts(pairs, tone) {
  const most = largest(pairs.map(([, count]) => count), 1);
  const bars = pairs
    .toSorted((a, b) => b[1] - a[1])
    .map(([name, count]) =>
      html("div.bar", html("span", name), html("span.number.soft", number(count)), track([tone, count / most])),
    );
  return html("div.bars.wide", bars);
}

const found = data.failures.length;
show(
  {
    command: "sim",
    title: data.group,
    verdict: found ? badge("bad", counted(found, "finding")) : badge("good", "passed"),
    about: `${counted(data.seeds, "simulated run")} under faults, with stand-ins for models and tools.`,
  },
  found > 0 && failures(),
  html(
    "div.columns",
    card("What was tried", list(data.summary)),
    data.seeds > 0 && card("How the runs ended", counts([["completed", data.completed], ...data.errors], "accent")),
  ),
  data.fired.length > 0 && card("Faults that fired", counts(data.fired, "warn")),
);
