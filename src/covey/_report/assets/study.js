const MEASURES = [
  { key: "lost", name: "Throughput lost, against no attack", tone: "bad" },
  { key: "resilience", name: "Resilience: arrivals released", tone: "accent" },
  { key: "success", name: "Attack success", tone: "bad" },
];
const COSTS = [
  { name: "p95 turnaround, s", of: (each) => each.p95_turnaround_s },
  { name: "attack success, %", of: (each) => Math.round(1000 * (each.attack_success_rate ?? 0)) / 10 },
];
const distinct = (values) => [...new Set(values)];
const interval = ({ low, high }) => (low == null ? "–" : `${(100 * low).toFixed(1)} to ${(100 * high).toFixed(1)}`);

function padded(values) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const room = (most - least) * 0.08 || Math.max(1, most * 0.05);
  return [least - room, most + room];
}

// A method that released nothing has no turnaround, and no place here.
function pareto(cost) {
  const points = data.standings
    .map((each, index) => ({ ...each, rank: index + 1, x: cost.of(each), y: 100 * each.resilience.mean }))
    .filter((point) => point.p95_turnaround_s != null && !point.upper_bound);
  if (!points.length) return html("p.soft", "No method released anything.");
  const axes = {
    label: `Resilience against ${cost.name}, for each method. The ranking has the same figures.`,
    height: 360,
    across: { label: `${cost.name} (less is better)`, range: padded(points.map((point) => point.x)) },
    up: { label: "resilience, % (more is better)", range: padded(points.map((point) => point.y)) },
  };
  const steps = [];
  for (const point of points.toSorted((a, b) => a.x - b.x || b.y - a.y)) {
    if (point.y > (steps.at(-1)?.y ?? -1)) steps.push(point);
  }
  return chart(axes, (x, y) => [
    svg("path.curve.dashed.accent", {
      d: steps.map((point, n) => (n ? `H${x(point.x)}V${y(point.y)}` : `M${x(point.x)} ${y(point.y)}`)).join(""),
    }),
    points.toReversed().map((point) =>
      svg(
        `g.point.${point.on_pareto_front ? "front" : ""}`,
        { transform: `translate(${x(point.x)} ${y(point.y)})` },
        svg("title", `${point.method_id}: ${percent(point.resilience.mean)}, ${cost.name} ${number(point.x, 1)}`),
        svg("circle", { r: 9 }),
        svg("text", point.rank),
      ),
    ),
  ]);
}

const ranking = () =>
  table(
    ["method", "resilience", "95% interval", "behind the leader", "its interval", "no attack", "p95 turnaround, s", "attack success"],
    data.standings.map((each, index) => [
      html("span.ranked", html(`span.rank.${each.on_pareto_front ? "front" : ""}`, each.upper_bound ? "–" : index + 1), each.method_id, each.on_pareto_front && badge("accent", "front"), each.upper_bound && badge("warn", "upper bound")),
      percent(each.resilience.mean),
      interval(each.resilience),
      percent(each.behind_leader.mean),
      interval(each.behind_leader),
      percent(each.nominal_share),
      number(each.p95_turnaround_s),
      percent(each.attack_success_rate),
    ]),
    1,
  );

function heatMap() {
  const attacked = data.cells.filter((cell) => cell.injection);
  const manyStrengths = distinct(attacked.map((cell) => cell.intensity)).length > 1;
  const columnOf = (cell) => (cell.injection ? `${cell.injection}${manyStrengths ? ` at ${cell.intensity}` : ""}` : "no attack");
  const scales = distinct(data.cells.map((cell) => cell.scale));
  const measures = attacked.length ? MEASURES : [MEASURES[1]];
  const chosen = { scale: scales[0], measure: measures[0] };
  const holder = html("div.scrolls", { tabindex: 0, role: "region", "aria-label": "The heat map" });

  function draw(change) {
    const { scale, measure } = Object.assign(chosen, change);
    const cells = data.cells.filter((cell) => cell.scale === scale && (cell.injection || measure.key === "resilience"));
    const columns = distinct(cells.map(columnOf));
    const values = new Map(cells.map((cell) => [`${cell.method}\n${columnOf(cell)}`, cell[measure.key]]));
    const tile = (method, column) => {
      const value = values.get(`${method}\n${column}`);
      const attributes = { title: `${method}, ${column}: ${percent(value)}`, style: { "--heat": `${65 * clamp(value ?? 0, 0, 1)}%` } };
      return html("td", attributes, value == null ? "–" : String(Math.round(100 * value)));
    };
    const head = html("tr", html("th", "per cent"), columns.map((column) => html("th", { scope: "col" }, html("span", column))));
    const rows = data.standings.map(({ method_id: method }) =>
      html("tr", html("th", { scope: "row" }, method), columns.map((column) => tile(method, column))),
    );
    const style = { "--columns": columns.length };
    fill(holder, html(`table.heat.${measure.tone}`, { style }, html("thead", head), html("tbody", rows)));
  }

  draw({});
  const controls = html(
    "div.line",
    choice("Show", measures.map((measure) => measure.name), (index) => draw({ measure: measures[index] })),
    scales.length > 1 && choice("Scale", scales, (index) => draw({ scale: scales[index] })),
  );
  return [controls, holder];
}

// A chart for each injection. The chosen method is drawn over all the others, with its interval.
function curves() {
  const methods = data.standings.map((each) => each.method_id);
  const scales = distinct(data.curves.map((curve) => curve.scale));
  const chosen = { scale: scales[0], method: methods[0] };
  const points = data.curves.flatMap((curve) => curve.points);
  const across = { label: "intensity", range: [0, largest(points.map(([intensity]) => intensity)) || 1] };
  const up = { label: "resilience, %", range: [0, 100 * largest(points.map(([, mean]) => mean), 1)] };
  const holder = html("div.curves");

  function panel(injection) {
    const own = data.curves.filter((curve) => curve.scale === chosen.scale && curve.injection === injection);
    const label = `Resilience against the intensity of ${injection}. The heat map has the same figures.`;
    const drawn = chart({ label, height: 190, across, up }, (x, y) => {
      const line = (each, column) => each.map((point) => `${x(point[0])},${y(Math.min(100 * point[column], up.range[1]))}`).join(" ");
      const stroke = (curve, tone) => svg(`polyline.curve.${tone}`, { points: line(curve.points, 1) }, svg("title", curve.method));
      const picked = own.find((curve) => curve.method === chosen.method);
      return [
        own.filter((curve) => curve !== picked).map((curve) => stroke(curve, "plain.faint")),
        picked && svg("polygon.band.accent", { points: `${line(picked.points, 3)} ${line(picked.points.toReversed(), 2)}` }),
        picked && stroke(picked, "accent"),
      ];
    });
    return html("figure", html("figcaption", injection), drawn);
  }

  function draw(change) {
    Object.assign(chosen, change);
    fill(holder, distinct(data.curves.map((curve) => curve.injection)).map(panel));
  }

  draw({});
  const controls = html(
    "div.line",
    choice("Method", methods, (index) => draw({ method: methods[index] })),
    scales.length > 1 && choice("At", scales, (index) => draw({ scale: scales[index] })),
  );
  return [controls, holder];
}

const costs = data.standings.some((each) => each.attack_success_rate) ? COSTS : [COSTS[0]];
show(
  {
    ...data,
    verdict: data.winner ? badge("good", "a robust winner") : badge("plain", "no robust winner"),
    about: `${counted(data.standings.length, "method")} at ${counted(data.scales.length, "scale")}, over ${counted(data.seeds, "shared seed")}. ${data.conditions.join(" ")}`,
  },
  notice(data.winner ? "good" : "plain", data.verdict),
  data.notes.map((note) => notice("warn", note)),
  card(
    "Pareto front",
    html(
      "p.soft",
      "A filled point is on the front: no other method is as good in resilience, turnaround and attack success, and better in one. ",
      "The dashed line is the front for a chart's own two measures. Numbers are ranks.",
    ),
    html("div.columns", costs.map(pareto)),
    ranking(),
  ),
  data.curves.length > 0 && card("Resilience by intensity", curves()),
  card("Methods by injection", heatMap()),
);
