// A pair of axes that is drawn again, at its real size, whenever its width changes.

const MARGIN = { left: 46, right: 22, top: 22, bottom: 38 };

function ticks([least, most], wanted) {
  const rough = (most - least) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(least / step);
  return Array.from({ length: Math.floor(most / step + 1e-9) - first + 1 }, (_, n) => (first + n) * step || 0);
}

// `across` and `up` have a `label` and a `range`. `marks` gets the two scales, and gives shapes.
function chart({ label, height, across, up }, marks) {
  const node = html("div.chart", { style: { height: `${height}px` } });
  const scale = ([least, most], from, to) => (value) => from + ((value - least) / (most - least)) * (to - from);
  new ResizeObserver(() => {
    const width = node.clientWidth;
    if (!width) return;
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const x = scale(across.range, MARGIN.left, right);
    const y = scale(up.range, bottom, MARGIN.top);
    const text = (left, top, anchor, words) => svg("text", { x: left, y: top, "text-anchor": anchor }, words);
    const picture = svg(
      "svg",
      { width, height, role: "img", "aria-label": label },
      ticks(up.range, height / 45).map((value) => [
        svg("path.rule", { d: `M${MARGIN.left} ${y(value)}H${right}` }),
        text(MARGIN.left - 8, y(value) + 4, "end", number(value, 3)),
      ]),
      ticks(across.range, width / 80).map((value) => text(x(value), bottom + 20, "middle", number(value, 3))),
      text(0, 10, "start", up.label),
      text(right, height - 2, "end", across.label),
      marks(x, y),
    );
    fill(node, picture);
  }).observe(node);
  return node;
}
