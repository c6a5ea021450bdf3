const VALIDATOR_TONES = { passed: "good", failed: "bad", skipped: "plain" };

function peerChart(peer) {
  const top = 1.05 * largest([data.threshold, ...peer.phi.map(([, phi]) => phi)], 1);
  const axes = {
    label: `Phi of ${peer.name} over time, with its outages and when it was suspected`,
    height: 220,
    across: { label: "seconds", range: [0, data.duration] },
    up: { label: "phi", range: [0, top] },
  };
  return chart(axes, (x, y) => {
    const spans = (classes, meaning, which, from, height) =>
      which.map(([start, end]) =>
        svg(
          `rect.${classes}`,
          { x: x(start), width: Math.max(2, x(end) - x(start)), y: from, height },
          svg("title", `${meaning} from ${number(start, 1)} to ${number(end, 1)} s`),
        ),
      );
    // A paused observer measured nothing, so the line breaks there.
    const points = peer.phi.map(([now, phi], n) => {
      const joined = n > 0 && !data.observer_pauses.some(([start, end]) => peer.phi[n - 1][0] < start && end <= now);
      return `${joined ? "L" : "M"}${x(now).toFixed(1)} ${y(phi ?? top).toFixed(1)}`;
    });
    return [
      spans("band.bad", "Down", peer.outages, y(top), y(0) - y(top)),
      spans("band.other", "Cut off", peer.partitions, y(top), y(0) - y(top)),
      spans("band.plain", "The observer was paused", data.observer_pauses, y(top), y(0) - y(top)),
      spans("solid.warn", "Suspected", peer.suspicions, y(0) + 2, 6),
      data.threshold != null && svg("path.curve.dashed.plain", { d: `M${x(0)} ${y(data.threshold)}H${x(data.duration)}` }),
      svg("path.curve.accent", { d: points.join("") }),
    ];
  });
}

// What the chart shows on hover, for those who have a keyboard or a touch screen.
function peerTimes(peer) {
  const kinds = { "really down": peer.outages, "really cut off": peer.partitions, "the observer was paused": data.observer_pauses, suspected: peer.suspicions };
  const spans = Object.entries(kinds).flatMap(([what, which]) => which.map(([start, end]) => [what, start, end]));
  const rows = spans
    .toSorted((a, b) => a[1] - b[1])
    .map(([what, start, end]) => [what, ...[start, end, end - start].map((time) => `${number(time, 1)} s`)]);
  return rows.length > 0 && html("details", html("summary", "Times"), table(["what", "from", "to", "for"], rows, 1));
}

function peerCard(peer) {
  const tally = [
    counted(peer.heartbeats, "heartbeat"),
    counted(peer.outages.length + peer.partitions.length, "absence"),
    counted(peer.suspicions.length, "suspicion"),
  ];
  return html("section.card", html("div.line", html("h2", peer.name), html("span.soft", tally.join(", "))), peerChart(peer), peerTimes(peer));
}

const eventful = (peer) => peer.outages.length + peer.partitions.length + peer.suspicions.length > 0;
show(
  {
    command: "liveness",
    title: data.scenario,
    verdict: data.passed ? badge("good", "passed") : badge("bad", "failed"),
    about: `${data.detector} with ${counted(data.probes, "probe")}, on a simulated network. Seed ${data.seed}.`,
  },
  figures(
    ["mean time to detect", seconds(data.mean_detection_time)],
    ["longest", seconds(data.max_detection_time)],
    ["false verdicts", number(data.mistakes)],
    ["heartbeats", number(data.heartbeats)],
  ),
  html(
    "section.card",
    table(
      ["validator", "verdict", "why"],
      data.validators.map((each) => [each.name, badge(VALIDATOR_TONES[each.status], each.status), each.message]),
    ),
  ),
  legend(
    [svg("path.curve.accent", { d: "M-8 0H8" }), "phi"],
    data.threshold != null && [svg("path.curve.dashed.plain", { d: "M-7 0H8" }), `threshold (${data.threshold})`],
    [swatch("band.bad"), "really down"],
    data.peers.some((peer) => peer.partitions.length) && [swatch("band.other"), "really cut off"],
    data.observer_pauses.length > 0 && [swatch("band.plain"), "the observer was paused"],
    [swatch("solid.warn"), "suspected"],
  ),
  data.peers.toSorted((a, b) => eventful(b) - eventful(a)).map(peerCard),
);
