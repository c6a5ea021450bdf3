// What every page's script may use. Text reaches the document only as text nodes.

// Control codes would vanish, and the marks that reorder text could disguise it, so they are spelled out.
const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const spelled = (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;
const harmless = (value) => (typeof value === "string" ? value.replaceAll("\r\n", "\n").replace(CONTROL, spelled) : value);
const data = JSON.parse(document.getElementById("data").textContent, (_, value) => harmless(value));

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// `spec` is a tag and its classes, as in "p.soft". Attributes may follow it, and then children.
function build(create, spec, rest) {
  const [tag, ...classes] = spec.split(".");
  const node = create(tag);
  node.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else node.setAttribute(name, value);
  }
  return fill(node, rest);
}
const html = (spec, ...rest) => build((tag) => document.createElement(tag), spec, rest);
const svg = (spec, ...rest) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), spec, rest);

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of present(children)) node.append(harmless(child));
  return node;
}

// A screen reader repeats a live region whenever it is filled.
const setText = (node, text) => node.textContent === text || fill(node, text);

// Gives `parent` a child for each item. Those of unchanged items stay, with their focus and state.
const drawnFor = new WeakMap();
function reconcile(parent, items, draw) {
  const old = drawnFor.get(parent) ?? new Map();
  const now = new Map(items.map((item) => [JSON.stringify(item), item]));
  for (const [key, node] of old) if (!now.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, item] of now) {
    const node = old.get(key) ?? draw(item);
    now.set(key, node);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  drawnFor.set(parent, now);
}

const number = (value, digits = 0) =>
  value == null ? "–" : value.toLocaleString("en", { maximumFractionDigits: digits });
const percent = (share) => (share == null ? "–" : `${(100 * share).toFixed(1)}%`);
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const dollars = (cost) => (!cost ? "unknown" : cost < 0.00005 ? "<$0.0001" : `$${cost.toFixed(4)}`);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const largest = (values, least = 0) => values.reduce((a, b) => Math.max(a, b), least);
const colour = (index) => ({ "--tone": `var(--c${index && 1 + ((index - 1) % 7)})` });

function seconds(value) {
  if (value == null) return "–";
  if (value < 1) return `${number(1000 * value, value < 0.01 ? 1 : 0)} ms`;
  if (value < 1000) return `${number(value, value < 100 ? 2 : 0)} s`;
  return value < 7200 ? `${number(value / 60, 1)} min` : `${number(value / 3600, 1)} h`;
}

const badge = (tone, text) => html(`span.badge.${tone}`, text);
const notice = (tone, ...children) => html(`p.notice.${tone}`, children);
const card = (title, ...children) => html("section.card", html("h2", title), children);
const list = (items) => items.length > 0 && html("ul", items.map((item) => html("li", item)));

const figures = (...pairs) =>
  html("dl.figures", pairs.filter(Boolean).map(([name, value]) => html("div", html("dt", name), html("dd", value))));

// Each entry is a shape, drawn around the origin, and what it means.
function legend(...entries) {
  const box = { width: 16, height: 16, viewBox: "-8 -8 16 16", "aria-hidden": true };
  const items = entries.filter(Boolean).map(([shape, meaning]) => html("span", svg("svg", box, shape), meaning));
  return html("div.line.legend", items);
}
const swatch = (classes) => svg(`rect.${classes}`, { x: -6, y: -6, width: 12, height: 12, rx: 2 });

// Columns from `numbersFrom` onwards are set to the right. On a phone, each cell has its own label.
function tableRow(columns, values, numbersFrom = Infinity, tag = "td") {
  const cell = (value, n) =>
    html(n >= numbersFrom ? `${tag}.number` : tag, { "data-label": columns[n] }, present([value]).length > 0 && html("div", [value]));
  return html("tr", values.map(cell));
}

function table(columns, rows, numbersFrom = Infinity) {
  const body = html("tbody", rows.map((row) => tableRow(columns, row, numbersFrom)));
  return html("div.scrolls", html("table.stacks", html("thead", tableRow(columns, columns, numbersFrom, "th")), body));
}

// Each part is a tone and a share of the width.
const track = (...parts) =>
  html("span.track", parts.map(([tone, share]) => html(`i.${tone}`, { style: { width: `${100 * share}%` } })));

function choice(label, options, onChoose) {
  const onchange = (event) => onChoose(event.target.selectedIndex);
  return html("label", `${label} `, html("select", { onchange }, options.map((text) => html("option", text))));
}

function show({ command, title, verdict, about }, ...sections) {
  document.title = `${title} · covey ${command}`;
  const header = html(
    "header",
    html("p.brand", html("b", "covey"), ` ${command}`),
    html("div.line", html("h1", title), verdict),
    html("p.soft", about),
  );
  fill(document.querySelector("main"), header, sections);
}
