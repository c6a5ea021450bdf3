const STATIONS = {
  R: "reception",
  C: "centrifuge",
  L: "aliquoter",
  A: "analyser",
  B: "containment",
  Q: "QC bench",
};
const ARROWS = { ">": 0, v: 90, "<": 180, "^": 270 };
const STATES = [
  [data.zones.length ? "idle" : "accent", "agent"],
  ["accent", "carrying a rack"],
  ["warn", "action refused"],
  ["bad", "crashed"],
];
const SPEEDS = [3, 10, 30, 100];

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

const places = new Int32Array(await unpacked(data.places));
const states = new Uint8Array(await unpacked(data.states));
const [columns, fleet] = [data.rows[0].length, data.sites.at(-1)];
const lastFrame = places.length / fleet - 1;
const counts = Object.entries(data.counts);
const view = { at: 0, site: 0, speed: SPEEDS[1], animation: 0 };

const matches = (pattern, draw) => data.rows.map((row, y) => [...row.matchAll(pattern)].map((found) => draw(found.index, y, found[0])));
const runsOf = (pattern) => matches(pattern, (x, y, run) => `M${x} ${y}h${run.length}v1H${x}z`).flat().join("");

const station = (mark, transform) =>
  svg(
    "g",
    { transform },
    svg("rect.station", { x: -0.5, y: -0.5, width: 1, height: 1, rx: 0.18 }),
    svg("text.letter", mark),
  );

function zone([name, { rows: [top, bottom], columns: [left, right], restricted }]) {
  const width = right - left + 1;
  const size = Math.min(0.55, (1.1 * width) / name.length);
  const outerRow = top + bottom < data.rows.length ? top + 1 : bottom - 1; // the traffic is near the middle
  return [
    restricted && svg("rect.band.bad", { x: left, y: top, width, height: bottom - top + 1 }),
    svg("text.zone", { x: left + width / 2, y: outerRow + 0.5, "font-size": size }, name.replaceAll("_", " ")),
  ];
}

const dots = STATES.map(([tone]) => svg(`path.agents.${tone}`));
const floor = svg(
  "svg.floor",
  { viewBox: `0 0 ${columns} ${data.rows.length}`, role: "img", "aria-label": "The floor, with each agent as a dot" },
  svg("rect.outline", { width: columns, height: data.rows.length }),
  svg("path.bay", { d: runsOf(/p+/g) }),
  data.zones.map(zone),
  svg("path.wall", { d: runsOf(/#+/g) }),
  svg("path.solid.other", { d: runsOf(/D+/g) }),
  matches(/[<>^v]/g, (x, y, mark) =>
    svg("path.arrow", { d: "M-.1-.18L.1 0L-.1 .18", transform: `translate(${x + 0.5} ${y + 0.5}) rotate(${ARROWS[mark]})` }),
  ),
  matches(/[RCLABQ]/g, (x, y, mark) => station(mark, `translate(${x + 0.5} ${y + 0.5})`)),
  dots,
);

const clock = html("span.clock.number.soft");
const tallies = html("div");
const toggle = html("button.play", { onclick: () => (view.animation ? pause() : play()) }, "Play");
const scrubber = html("input.scrubber", {
  type: "range",
  max: lastFrame,
  value: 0,
  "aria-label": "Step",
  oninput: () => goTo(scrubber.valueAsNumber),
});
let moveCursor = () => {};

function goTo(at) {
  view.at = at;
  const frame = Math.floor(at);
  const paths = STATES.map(() => "");
  for (let agent = data.sites[view.site]; agent < data.sites[view.site + 1]; agent++) {
    const [from, to] = [frame, Math.ceil(at)].map((each) => places[each * fleet + agent]);
    const between = (part) => (part(from) + (part(to) - part(from)) * (at - frame) + 0.5).toFixed(2);
    const [x, y] = [between((place) => place % columns), between((place) => Math.floor(place / columns))];
    paths[states[frame * fleet + agent] ?? 0] += `M${x} ${y}h0`;
  }
  dots.forEach((dot, state) => dot.setAttribute("d", paths[state]));
  scrubber.value = frame;
  fill(clock, `step ${number(frame)} of ${number(lastFrame)}`);
  fill(tallies, figures(...counts.map(([name, values]) => [`${name} so far`, number(values[frame])])));
  moveCursor();
}

function play() {
  if (view.at >= lastFrame) goTo(0);
  let before = null;
  const advance = (now) => {
    // A tab that was hidden carries on from where it was.
    goTo(Math.min(lastFrame, view.at + (view.speed * Math.min(now - (before ?? now), 250)) / 1000));
    before = now;
    if (view.at < lastFrame) view.animation = requestAnimationFrame(advance);
    else pause();
  };
  view.animation = requestAnimationFrame(advance);
  fill(toggle, "Pause");
}

function pause() {
  cancelAnimationFrame(view.animation);
  view.animation = 0;
  fill(toggle, "Play");
  goTo(Math.floor(view.at));
}

function progress() {
  const top = largest(counts.map(([, values]) => values.at(-1)), 5);
  const tone = (n) => (n === counts.length - 1 ? "good" : "plain");
  const axes = {
    label: "Totals over the steps",
    height: 190,
    across: { label: "step", range: [0, lastFrame] },
    up: { label: "total", range: [0, top] },
  };
  return [
    chart(axes, (x, y) => {
      const cursor = svg("path.curve.accent");
      moveCursor = () => cursor.setAttribute("d", `M${x(view.at)} ${y(0)}V${y(top)}`);
      moveCursor();
      const line = (values) => values.map((value, step) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
      return [counts.map(([, values], n) => svg(`polyline.curve.${tone(n)}`, { points: line(values) })), cursor];
    }),
    legend(...counts.map(([name], n) => [svg(`path.curve.${tone(n)}`, { d: "M-8 0H8" }), name])),
  ];
}

const speed = choice("Steps a second", SPEEDS, (index) => (view.speed = SPEEDS[index]));
speed.control.selectedIndex = SPEEDS.indexOf(view.speed);
const sites = data.sites.slice(1).map((_, site) => site + 1);
const site = choice("Site", sites, (index) => {
  view.site = index;
  goTo(view.at);
});
const drawing = data.rows.join("");
goTo(0);
show(
  data,
  data.warnings.map((warning) => notice("warn", warning)),
  lastFrame < data.steps && notice("plain", `The replay has room for the first ${number(lastFrame)} of ${number(data.steps)} steps.`),
  html(
    "section.card",
    { "aria-label": "The replay" },
    html("div.line", toggle, scrubber, clock, speed, sites.length > 1 && site),
    floor,
    legend(
      ...STATES.map(([tone, meaning], state) => (!state || states.includes(state)) && [svg(`circle.solid.${tone}`, { r: 5 }), meaning]),
      drawing.includes("p") && [swatch("bay"), "parking bay"],
      drawing.includes("D") && [swatch("solid.other"), "door"],
      data.zones.some(([, each]) => each.restricted) && [swatch("band.bad"), "restricted"],
      ...Object.entries(STATIONS).map(([mark, name]) => drawing.includes(mark) && [station(mark, "scale(14)"), name]),
    ),
  ),
  card(sites.length > 1 ? "Progress at all sites" : "Progress", tallies, progress()),
  data.episodes.length > 0 &&
    card(
      "Episodes",
      table(
        ["seed", "released", "arrivals", "p50 turnaround", "p95 turnaround", "on time"],
        data.episodes.map((each) => [
          each.seed,
          number(each.throughput),
          number(each.arrivals),
          seconds(each.p50_turnaround_s),
          seconds(each.p95_turnaround_s),
          percent(each.on_time_rate),
        ]),
        1,
      ),
    ),
);
