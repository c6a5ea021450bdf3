const ARROWS = { ">": 0, v: 90, "<": 180, "^": 270 };
const STATES = [
  [data.zones.length ? "idle" : "accent", "agent"],
  ["accent", "carrying a rack"],
  ["warn", "action refused"],
  ["bad", "crashed"],
];
const SPEEDS = [3, 10, 30, 100];
const CELLS_AT_FULL_ZOOM = 6;
const TRAIL_STEPS = 40;

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

const places = new Int32Array(await unpacked(data.places));
const states = new Uint8Array(await unpacked(data.states));
// The tray that each agent is bound for, or where there are no trays, the place of its goal.
const boundFor = new Int32Array(await unpacked(data.bound_for));
const [columns, rows, fleet] = [data.rows[0].length, data.rows.length, data.sites.at(-1)];
const mostZoom = Math.max(2, Math.max(columns, rows) / CELLS_AT_FULL_ZOOM);
const lastFrame = places.length / fleet - 1;
const counts = Object.entries(data.counts);
const view = { at: 0, site: 0, speed: SPEEDS[1], animation: 0, zoom: 1, centre: [columns / 2, rows / 2], followed: null };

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
const [trail, ring, goal] = [svg("polyline.trail.accent"), svg("path.followed"), svg("path.goal.good")];
const floor = svg(
  "svg.floor",
  { role: "img", "aria-label": "The floor, with each agent as a dot", style: { "aspect-ratio": `${columns} / ${rows}` } },
  svg("rect.outline", { width: columns, height: data.rows.length }),
  svg("path.bay", { d: runsOf(/p+/g) }),
  data.zones.map(zone),
  svg("path.wall", { d: runsOf(/#+/g) }),
  svg("path.solid.other", { d: runsOf(/D+/g) }),
  matches(/[<>^v]/g, (x, y, mark) =>
    svg("path.arrow", { d: "M-.1-.18L.1 0L-.1 .18", transform: `translate(${x + 0.5} ${y + 0.5}) rotate(${ARROWS[mark]})` }),
  ),
  matches(/[A-CE-Z]/g, (x, y, mark) => station(mark, `translate(${x + 0.5} ${y + 0.5})`)),
  goal,
  trail,
  dots,
  ring,
);

const clock = html("span.clock.number.soft");
const [tallies, doing] = [html("div"), html("span.doing.soft")];
const toggle = html("button.play", { onclick: () => (view.animation ? pause() : play()) }, "Play");
const scrubber = html("input.scrubber", {
  type: "range",
  max: lastFrame,
  value: 0,
  "aria-label": "Step",
  oninput: () => goTo(scrubber.valueAsNumber),
});
let moveCursor = () => {};

// The middle of an agent, as [x, y], at a time that may lie between two frames.
function position(agent, at) {
  const [from, to] = [Math.floor(at), Math.ceil(at)].map((frame) => places[frame * fleet + agent]);
  const between = (part) => part(from) + (part(to) - part(from)) * (at % 1) + 0.5;
  return [between((place) => place % columns), between((place) => Math.floor(place / columns))];
}

const agentsInView = () => Array.from({ length: data.sites[view.site + 1] - data.sites[view.site] }, (_, n) => data.sites[view.site] + n);

function aimCamera() {
  const size = [columns / view.zoom, rows / view.zoom];
  const wanted = view.followed == null ? view.centre : position(view.followed, view.at);
  view.centre = [columns, rows].map((whole, axis) => clamp(wanted[axis], size[axis] / 2, whole - size[axis] / 2));
  floor.setAttribute("viewBox", [...view.centre.map((middle, axis) => middle - size[axis] / 2), ...size].join(" "));
  floor.classList.toggle("zoomed", view.zoom > 1);
}

// The point `fixed` stays where it is on the screen.
function zoomBy(factor, fixed = view.centre) {
  const zoom = clamp(view.zoom * factor, 1, mostZoom);
  view.centre = view.centre.map((middle, axis) => fixed[axis] + ((middle - fixed[axis]) * view.zoom) / zoom);
  view.zoom = zoom;
  aimCamera();
}

function follow(agent) {
  view.followed = agent;
  follower.control.selectedIndex = agent == null ? 0 : agent + 1;
  if (agent != null) {
    site.control.selectedIndex = view.site = data.sites.findLastIndex((first) => first <= agent);
    if (view.zoom === 1) zoomBy(3);
  }
  goTo(view.at);
}

function markFollowed(frame) {
  for (const shape of [trail, ring, goal]) shape.style.display = view.followed == null ? "none" : "";
  if (view.followed == null) return fill(doing, "Click an agent to follow it. Drag to pan, and Ctrl-scroll or pinch to zoom.");
  const [[x, y], entry] = [position(view.followed, view.at), frame * fleet + view.followed];
  const first = Math.max(0, frame - TRAIL_STEPS);
  const past = Array.from({ length: frame - first + 1 }, (_, n) => position(view.followed, first + n));
  trail.setAttribute("points", [...past, [x, y]].join(" "));
  ring.setAttribute("d", `M${x - 0.6} ${y}a.6 .6 0 1 0 1.2 0a.6 .6 0 1 0 -1.2 0`);
  const words = (place) => `row ${Math.floor(place / columns)}, column ${place % columns}`;
  const target = boundFor[entry];
  if (!data.trays.length) goal.setAttribute("d", `M${target % columns} ${Math.floor(target / columns)}h1v1h-1z`);
  const bound = data.trays.length ? data.trays[target] : words(target);
  const facts = [`at ${words(places[entry])}`, states[entry] && STATES[states[entry]][1], bound && `bound for ${bound}`];
  fill(doing, `agent_${view.followed}: ${facts.filter(Boolean).join("; ")}.`);
}

function pointOf(event) {
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(floor.getScreenCTM().inverse());
  return [x, y];
}

let drag = null;
floor.addEventListener("pointerdown", (event) => {
  drag = { held: pointOf(event), from: [event.clientX, event.clientY], moved: false };
  floor.setPointerCapture(event.pointerId);
});
floor.addEventListener("pointermove", (event) => {
  if (!drag) return;
  drag.moved ||= Math.hypot(event.clientX - drag.from[0], event.clientY - drag.from[1]) > 4;
  if (!drag.moved) return;
  if (view.followed != null) follow(null);
  const under = pointOf(event);
  view.centre = view.centre.map((middle, axis) => middle + drag.held[axis] - under[axis]);
  aimCamera();
});
floor.addEventListener("pointerup", (event) => {
  const [clicked, [x, y]] = [drag && !drag.moved, pointOf(event)];
  drag = null;
  if (!clicked) return;
  const gap = (agent) => Math.hypot(...position(agent, view.at).map((value, axis) => value - [x, y][axis]));
  const nearest = agentsInView().reduce((best, agent) => (gap(agent) < gap(best) ? agent : best));
  follow(gap(nearest) < 1 ? nearest : null);
});
floor.addEventListener("pointercancel", () => (drag = null));
// A plain scroll stays the page's. A touchpad's pinch arrives as a scroll with Ctrl.
floor.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoomBy(Math.exp(-clamp(event.deltaY, -30, 30) / 100), pointOf(event));
});

function goTo(at) {
  view.at = at;
  const frame = Math.floor(at);
  const paths = STATES.map(() => "");
  for (const agent of agentsInView()) {
    const [x, y] = position(agent, at);
    paths[states[frame * fleet + agent] ?? 0] += `M${x.toFixed(2)} ${y.toFixed(2)}h0`;
  }
  dots.forEach((dot, state) => dot.setAttribute("d", paths[state]));
  markFollowed(frame);
  aimCamera();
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
  follow(null);
});
const names = Array.from({ length: fleet }, (_, agent) => `agent_${agent}`);
const follower = choice("Follow", ["no one", ...names], (index) => follow(index ? index - 1 : null));
const camera = [
  html("button", { onclick: () => zoomBy(1.5) }, "Zoom in"),
  html("button", { onclick: () => zoomBy(1 / 1.5) }, "Zoom out"),
  html("button", { onclick: () => zoomBy(0) }, "Whole floor"),
];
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
    html("div.line", camera, follower, doing),
    floor,
    legend(
      ...STATES.map(([tone, meaning], state) => (!state || states.includes(state)) && [svg(`circle.solid.${tone}`, { r: 5 }), meaning]),
      drawing.includes("p") && [swatch("bay"), "parking bay"],
      drawing.includes("D") && [swatch("solid.other"), "door"],
      data.zones.some(([, each]) => each.restricted) && [swatch("band.bad"), "restricted"],
      ...Object.entries(data.stations).map(([mark, name]) => drawing.includes(mark) && [station(mark, "scale(14)"), name]),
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
