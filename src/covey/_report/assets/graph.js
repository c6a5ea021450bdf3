// The causal graph: a lane for each agent, and a row for each event. Only the rows in view exist.

const ROW = 30;
const WIDE_LANE = 68;
// A narrower lane has no name above it. Each row's caption names its agent.
const NAMED_LANE = 13;
const SPARE_ROWS = 10;
const MOST_LINKS = 40;
const CIRCLE = "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0";
const KINDS = {
  delegation: ["asks", "M-4-5L5 0L-4 5Z"],
  tool_call: ["tool call", "M-4-4H4V4H-4Z"],
  agent_result: ["result", CIRCLE],
  state_update: ["state", "M0-5L5 0L0 5L-5 0Z"],
  message: ["message", CIRCLE],
};
const STATUS_TONES = { failed: "bad", in_doubt: "warn" };

const shape = (kind, attributes) =>
  svg(kind === "message" ? "path.node.hollow" : "path.node", { d: KINDS[kind][1], ...attributes });
const tokens = (used) => (used.input_tokens ?? 0) + (used.output_tokens ?? 0);

function edge(x1, y1, down, x2, y2) {
  const bend = (xa, ya, xb, yb) => `C${xa} ${(ya + yb) / 2} ${xb} ${(ya + yb) / 2} ${xb} ${yb}`;
  if (y2 - y1 <= ROW) return `M${x1} ${y1}${bend(x1, y1, x2, y2)}`;
  return `M${x1} ${y1}${bend(x1, y1, down, y1 + ROW)}V${y2 - ROW}${bend(down, y2 - ROW, x2, y2)}`;
}

class Graph {
  // `actions` gives what may be done with the selected row.
  constructor({ lanes, rows, marks }, beneath, actions) {
    Object.assign(this, { lanes, rows, actions });
    this.link(marks);
    this.picture = svg("svg", { "aria-hidden": true });
    this.inView = html("div");
    this.detail = html("div.detail", { role: "group", tabindex: 0, "aria-label": "The selected event", "aria-live": "polite" });
    this.events = this.scroller();
    const kinds = Object.keys(KINDS).filter((kind) => rows.some((row) => row.kind === kind));
    const key = legend(...kinds.map((kind) => [shape(kind, { style: colour(0) }), KINDS[kind][0]]));
    const tools = html("div.line", key, rows.length > 20 && this.finder());
    this.node = html("div.graph", tools, html("div.stack", this.events, beneath), this.detail);
    this.fit();
    const broke = marks.find(([, kind]) => kind === "broke" || kind === "fork");
    this.select(broke?.[0] ?? Math.max(0, rows.findIndex((row) => row.status !== "ok")));
    requestAnimationFrame(() => this.reveal());
    new ResizeObserver(() => {
      this.fit();
      this.draw();
    }).observe(this.events);
  }

  // However many lanes there are, they leave most of the width to the captions.
  fit() {
    const width = this.events.clientWidth || innerWidth;
    const lane = Math.min(WIDE_LANE, Math.min(360, width * (width < 500 ? 0.25 : 0.38)) / this.lanes.length);
    if (lane === this.lane) return;
    [this.lane, this.drawn] = [lane, null];
    this.picture.setAttribute("width", lane * this.lanes.length);
    this.names.className = `names ${lane >= 0.7 * WIDE_LANE ? "" : lane >= NAMED_LANE ? "upright" : "unnamed"}`;
    this.events.style.setProperty("--lane", `${lane}px`);
    this.events.style.setProperty("--lanes", `${lane * this.lanes.length + 8}px`);
  }

  link(marks) {
    const latest = [];
    this.rows.forEach((row, index) => {
      Object.assign(row, { next: [], marks: [], above: latest[row.lane] ?? -1, below: Infinity });
      if (row.above >= 0) this.rows[row.above].below = index;
      latest[row.lane] = index;
    });
    this.rows.forEach((row, index) => row.after.forEach((earlier) => this.rows[earlier].next.push(index)));
    for (const [index, kind, words] of marks) this.rows[index].marks.push({ kind, words });
  }

  scroller() {
    const { lanes, rows } = this;
    const names = lanes.map((name, lane) => html("b", { title: name, style: colour(lane) }, name));
    const priced = rows.some((row) => row.used?.cost);
    const metered = rows.some((row) => row.used);
    this.spent = (used) => used && (priced ? dollars(used.cost) : number(tokens(used)));
    this.head = html(
      "div.lanes",
      { "aria-hidden": true },
      html("span.number", "time"),
      (this.names = html("span.names", names)),
      html("span", "event"),
      html("span.number", "took"),
      html("span.number", metered && (priced ? "cost" : "tokens")),
    );
    const style = { "--cost": metered ? "66px" : "0px" };
    const body = html("div.rows", { style: { height: `${ROW * rows.length}px` } }, this.inView, this.picture);
    return html(
      "div.events",
      {
        role: "listbox",
        tabindex: 0,
        "aria-label": "Events",
        onscroll: () => this.draw(),
        onkeydown: (event) => this.onKey(event),
      },
      html("div.sheet", { style }, this.head, body),
    );
  }

  finder() {
    const status = html("span.soft", { role: "status" });
    const find = (text, step) => {
      const wanted = text.toLowerCase();
      const found = wanted ? this.rows.flatMap((row, index) => (this.words(row).includes(wanted) ? [index] : [])) : [];
      const match =
        step < 0
          ? (found.findLast((index) => index < this.selected) ?? found.at(-1))
          : (found.find((index) => index >= this.selected + step) ?? found[0]);
      fill(status, wanted && (found.length ? `${number(found.indexOf(match) + 1)} of ${number(found.length)}` : "none"));
      if (found.length) this.select(match);
    };
    const box = html("input", {
      type: "search",
      placeholder: "Find an event",
      "aria-label": "Find an event. Enter gives the next.",
      oninput: () => find(box.value, 0),
      onkeydown: (event) => event.key === "Enter" && find(box.value, event.shiftKey ? -1 : 1),
    });
    return html("div.line", status, box);
  }

  words(row) {
    row.words ??= [this.lanes[row.lane], row.id, row.status, row.caption, ...row.fields.map(([, value]) => value)]
      .join("\n")
      .toLowerCase();
    return row.words;
  }

  onKey(event) {
    const at = this.selected;
    const screen = Math.floor(this.events.clientHeight / ROW) - 2;
    const target = {
      ArrowDown: at + 1,
      ArrowUp: at - 1,
      PageDown: at + screen,
      PageUp: at - screen,
      Home: 0,
      End: Infinity,
      ArrowLeft: this.rows[at].after.at(-1) ?? at,
      ArrowRight: this.rows[at].next[0] ?? at,
    }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    this.select(clamp(target, 0, this.rows.length - 1));
  }

  select(index) {
    this.selected = index;
    this.events.setAttribute("aria-activedescendant", `event-${index}`);
    this.describe(this.rows[index], index);
    this.reveal();
  }

  reveal() {
    const { events } = this;
    const room = events.clientHeight - this.head.offsetHeight;
    const top = this.selected * ROW;
    const far = top < events.scrollTop - ROW || top > events.scrollTop + room + ROW;
    events.scrollTop = far ? top - room / 2 : clamp(events.scrollTop, top + ROW - room, top);
    this.draw();
  }

  draw() {
    const { rows, events } = this;
    const first = Math.max(0, Math.floor(events.scrollTop / ROW) - SPARE_ROWS);
    const end = Math.min(rows.length, first + Math.ceil(events.clientHeight / ROW) + 2 * SPARE_ROWS);
    const view = `${first} ${end} ${this.selected}`;
    if (view === this.drawn) return;
    this.drawn = view;
    const shown = rows.slice(first, end);
    const height = ROW * shown.length;
    const x = (lane) => (lane + 0.5) * this.lane;
    const y = (index) => (clamp(index, first - 3, end + 3) - first + 0.5) * ROW;
    // The many edges of a wide join that only pass through the view come out alike, and are drawn once.
    const [near, others] = [new Map(), new Map()];
    for (let to = first; to < rows.length; to++) {
      for (const from of rows[to].after) {
        if (from >= end) continue;
        const edges = from === this.selected || to === this.selected ? near : others;
        const down = this.track(from, to, x);
        const key = from < first && to >= end ? down : `${from} ${to}`;
        if (!edges.has(key)) edges.set(key, edge(x(rows[from].lane), y(from), down, x(rows[to].lane), y(to)));
      }
    }
    this.picture.setAttribute("height", height);
    this.picture.style.top = `${first * ROW}px`;
    fill(
      this.picture,
      this.lanes.map((_, lane) => svg("path.rail", { d: `M${x(lane)} 0V${height}`, style: colour(lane) })),
      svg("path.edge", { d: [...others.values()].join("") }),
      svg("path.edge.near", { d: [...near.values()].join("") }),
      shown.map((row, n) => this.dot(row, `translate(${x(row.lane)} ${y(first + n)})`)),
    );
    fill(this.inView, shown.map((row, n) => this.line(row, first + n)));
  }

  // An edge runs down one lane, and steps aside where that would take it through another event.
  track(from, to, x) {
    const [source, target] = [this.rows[from], this.rows[to]];
    const handedOver = source.kind === "delegation" && source.to === target.lane;
    const blocked = handedOver ? target.above > from : source.below < to;
    return x((handedOver ? target : source).lane) + (blocked ? Math.min(14, this.lane / 2 - 1) : 0);
  }

  dot(row, transform) {
    const tone = STATUS_TONES[row.status];
    const style = tone ? { "--tone": `var(--${tone})` } : colour(row.lane);
    const ring = row.marks.length > 0 && svg(`circle.ring.${row.marks.at(-1).kind}`, { r: 10 });
    return svg("g", { transform }, ring, shape(row.kind, { style }));
  }

  line(row, index) {
    return html(
      `div.event.${row.marks.at(-1)?.kind ?? ""}`,
      {
        id: `event-${index}`,
        role: "option",
        "aria-selected": index === this.selected,
        "aria-posinset": index + 1,
        "aria-setsize": this.rows.length,
        style: { top: `${index * ROW}px` },
        onclick: () => this.select(index),
      },
      html("span.number", seconds(row.at)),
      html("span"),
      html(
        "span.caption",
        { title: harmless(row.caption) },
        [...new Set(row.marks.map((mark) => mark.kind))].map((kind) => badge(kind, kind)),
        html("b.toned", { style: colour(row.lane) }, this.lanes[row.lane]),
        html(row.status === "ok" ? "span" : `span.toned.${STATUS_TONES[row.status]}`, row.caption),
      ),
      html("span.number", row.took > 0 && seconds(row.took)),
      html("span.number", this.spent(row.used)),
    );
  }

  describe(row, index) {
    const field = (name, ...value) => [html("dt", name), html("dd", value)];
    const jump = (other) => {
      this.select(other);
      this.events.focus({ preventScroll: true });
    };
    const button = (other) =>
      html("button", { onclick: () => jump(other) }, `#${other + 1} ${this.lanes[this.rows[other].lane]}`);
    const links = (name, others) =>
      others.length > 0 &&
      field(
        name,
        others.slice(0, MOST_LINKS).map(button),
        others.length > MOST_LINKS && `and ${number(others.length - MOST_LINKS)} more`,
      );
    const { used } = row;
    fill(
      this.detail,
      html(
        "div.line",
        html("h3", `#${index + 1} ${this.lanes[row.lane]}`, row.to != null && ` → ${this.lanes[row.to]}`),
        badge("plain", row.kind),
        row.status !== "ok" && badge(STATUS_TONES[row.status], row.status),
      ),
      row.marks.map((mark) => notice(mark.kind, mark.words)),
      this.actions?.(row),
      html(
        "dl",
        row.at != null && field("time", `at ${seconds(row.at)}`, row.took > 0 && `; it took ${seconds(row.took)}`),
        used &&
          field(
            "the model's replies that led here",
            `${number(used.input_tokens ?? 0)} tokens in, ${number(used.output_tokens ?? 0)} out`,
            used.cost > 0 && `, ${dollars(used.cost)}`,
          ),
        row.fields.map(([name, value]) => field(name, html("pre", value))),
        links("depends on", row.after),
        links("leads to", row.next),
        field("id", html("code", row.id)),
      ),
    );
  }
}

const graph = (drawn, beneath) =>
  drawn.rows.length ? new Graph(drawn, beneath).node : [html("p.soft", "No event was recorded."), beneath];
