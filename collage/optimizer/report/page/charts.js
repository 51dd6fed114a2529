// Bars, the strip of steps, and the search's curve.

const [INK, FAINT] = ["ink", "wire"].map((name) => ({ "--colour": `var(--${name})` }));
const swatch = (model, backend) => html("span", { class: "swatch", style: model.paint(backend) });
const costOf = (steps) => sum(steps, (step) => step.cost_ms);
const byBackend = (steps) =>
  [...grouped(steps, (step) => step.backend)].sort((a, b) => costOf(b[1]) - costOf(a[1]));

// The cells of one row of a bar chart. `parts` are [paint, share of the full length].
function barCells(label, parts, value, remark) {
  const bars = parts.map(([paint, share]) =>
    html("i", { style: { ...paint, width: `${100 * (share || 0)}%` } }),
  );
  return [
    html("span", { class: "label" }, label),
    html("span", { class: "bar" }, bars),
    html("span", { class: "value" }, value),
    html("span", { class: "value note" }, remark),
  ];
}

// The same for the cost of some steps, split by backend.
function costCells(model, label, steps, longest) {
  const parts = byBackend(steps).map(([backend, own]) => [
    model.paint(backend),
    costOf(own) / longest,
  ]);
  return barCells(label, parts, duration(costOf(steps)), percent(costOf(steps) / model.total));
}

function drawStrip(model, actions) {
  let x = 0;
  const slices = model.steps.map((step) => {
    const width = 1000 * (model.total ? step.cost_ms / model.total : 1 / model.steps.length);
    const settings = {
      x,
      width,
      height: 1,
      style: model.paint(step.backend),
      onclick: () => actions.select(step),
    };
    x += width;
    const title = svg("title", {}, `${step.title}\n${step.backend}, ${duration(step.cost_ms)}`);
    return [step, svg("rect", { ...settings, class: width > 2 ? "wide" : undefined }, title)];
  });
  byId("strip").setAttribute("viewBox", "0 0 1000 1");
  refill(
    byId("strip"),
    slices.map(([, slice]) => slice),
  );
  return new Map(slices);
}

// The leader's time after each round. `gain` is the first leader's time over the present one's.
function searchCurve({ generations, winner_ms }) {
  const first = winner_ms * generations.at(-1).gain,
    end = generations.at(-1).seconds || 1;
  const [left, right, top, bottom] = [62, 350, 12, first > winner_ms ? 78 : 26];
  const range = Math.max(first - winner_ms, 0.02 * first);
  const x = (seconds) => left + ((right - left) * seconds) / end;
  const y = (gain) => top + ((bottom - top - 10) * (first - first / gain)) / range;
  const label = (at, height, anchor, text) =>
    svg("text", { x: at, y: height, "text-anchor": anchor }, text);
  const lowest = y(generations.at(-1).gain);
  return svg(
    "svg",
    {
      class: "curve",
      viewBox: `0 0 360 ${bottom + 20}`,
      role: "img",
      "aria-label": "The leader's time during the search",
    },
    svg("path", { class: "axis", d: `M${left} ${top - 6}V${bottom}H${right}` }),
    svg("path", {
      d: `M${left} ${top}` + generations.map((g) => `H${x(g.seconds)}V${y(g.gain)}`).join(""),
    }),
    generations.map((g, i) => {
      const title = `Round ${i + 1}: ${counted(g.tried, "placement")} tried, ${duration(first / g.gain)}`;
      return svg("circle", { cx: x(g.seconds), cy: y(g.gain), r: 3.5 }, svg("title", {}, title));
    }),
    label(left - 6, top + 4, "end", duration(first)),
    lowest > top + 12 && label(left - 6, lowest + 4, "end", duration(winner_ms)),
    label(left, bottom + 14, "start", "0 s"),
    label(right, bottom + 14, "end", `${end.toFixed(end < 10 ? 1 : 0)} s`),
  );
}
