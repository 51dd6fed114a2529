// An error budget: the formats that were placed, and the curve of time against error.

function brief(error) {
  if (typeof error !== "number") return "unknown";
  return error && error < 1e-3 ? error.toExponential(1) : String(+error.toPrecision(2));
}

const narrowFormat = (step) => step?.precision !== "fp32" && step?.precision;

function budgetAccount(model, actions) {
  const { held_out, error, max_error, metric, metric_name, curve } = model.report.budget;
  const rows = [...grouped(model.steps, (step) => step.precision ?? CONVERSION)].sort(
    (a, b) => costOf(b[1]) - costOf(a[1]),
  );
  const query = (format) => (format === CONVERSION ? backendQuery(format) : `format:${format}`);
  const measure = metric ? `By ${metric_name ?? "your metric"}, the error` : "The relative L2 error";
  const narrow = model.groups.filter((group) => "rounding" in group);
  return [
    html(
      "p",
      {},
      `${measure} is ${brief(error)} on ${counted(held_out, "held-out call")}, ` +
        `and ${max_error} is allowed. ${looserBudget(model.report)}`,
    ),
    rows.map(([format, steps]) =>
      searchRow(model, actions, format, steps, costOf(rows[0][1]), query(format)),
    ),
    narrow.length > 0 && narrowLayers(narrow, actions),
    curve.length > 1 && otherBudgets(model),
  ];
}

function looserBudget({ budget: { curve, max_error }, reasons }) {
  const chosen = curve.find((point) => point.chosen);
  const looser = curve.filter((point) => point.least_budget > max_error && point.ms < chosen.ms);
  if (reasons?.replayed) return "Other budgets were not tried, since --placement was given.";
  if (!looser.length) return "A looser budget would gain nothing: no faster placement was found.";
  const gains = distinct([looser[0], looser.at(-1)]).map(
    ({ least_budget, ms }) => `about ${(chosen.ms / ms).toFixed(2)} times as fast with --max-error ${brief(least_budget)}`,
  );
  return `The module would be ${gains.join(", and ")}. No looser budget would gain more.`;
}

function narrowLayers(groups, actions) {
  const row = (group) =>
    html(
      "button",
      {
        class: "row narrow",
        title: group.main.name,
        onclick: () => actions.select(group),
        ...marking(actions, [group]),
      },
      html("span", { class: "label" }, layerLabel(group.main.name)),
      html("span", { class: "value note" }, group.precision),
      html("span", { class: "value" }, "error" in group && brief(group.error)),
    );
  return [
    html("h4", {}, "Narrow layers, by the error that each adds alone"),
    abridged([...groups].sort((a, b) => b.error - a.error), 5, row),
  ];
}

// The report's curve is on the scale of a whole call. Here it is on that of the steps above it.
function otherBudgets({ report, isFirst }) {
  const { budget, groups, conversions, points } = report;
  const own = costOf([...groups, ...conversions]),
    scale = own / budget.curve.find((point) => point.chosen).ms;
  const curve = budget.curve.map((point) => ({ ...point, ms: point.ms * scale }));
  const slowest = greatest(curve, (point) => point.ms);
  const row = ({ chosen, least_budget, ms }) => {
    const label = chosen ? "This module" : least_budget ? `--max-error ${brief(least_budget)}` : "No budget";
    return html(
      "div",
      { class: `row budget${chosen ? " chosen" : ""}` },
      barCells(label, [[chosen ? INK : FAINT, ms / slowest]], duration(ms), times(own / ms)),
    );
  };
  return [
    html("h4", {}, `Other budgets${isFirst ? "" : at(points[0])}`),
    errorCurve(curve),
    curve.map(row),
    note(
      "Times are sums of the steps' costs, and × is speed against this module. A solid point's " +
        "error was measured, and a hollow one's is estimated. Each budget leaves a margin for " +
        "unseen calls.",
    ),
  ];
}

// Errors differ by orders of magnitude, so their axis is logarithmic, with no error at its left end.
function errorCurve(curve) {
  const [left, right, top, bottom] = [62, 345, 12, 110];
  const logs = curve.filter((point) => point.error > 0).map((point) => Math.log(point.error));
  const [least, most] = [Math.min(...logs), Math.max(...logs)];
  const slowest = greatest(curve, (point) => point.ms),
    fastest = Math.min(...curve.map((point) => point.ms));
  const x = ({ error }) =>
    error > 0 ? right - ((right - left - 45) * (most - Math.log(error))) / (most - least || 1) : left;
  const y = ({ ms }) => top + ((bottom - top - 10) * (slowest - ms)) / (slowest - fastest || 1);
  const label = (at, height, anchor, text) =>
    svg("text", { x: at, y: height, "text-anchor": anchor }, text);
  const dot = (point) => {
    const formats = Object.entries(point.formats).map(([name, count]) => `${count} ${name}`);
    const title = `Error ${brief(point.error)}, ${duration(point.ms)}: ${formats.join(", ")}`;
    const settings = {
      cx: x(point),
      cy: y(point),
      r: point.chosen ? 6 : 3.5,
      class: point.measured ? undefined : "estimated",
    };
    return svg("circle", settings, svg("title", {}, title));
  };
  const first = curve.find((point) => point.error > 0);
  return svg(
    "svg",
    {
      class: "curve",
      viewBox: `0 0 360 ${bottom + 20}`,
      role: "img",
      "aria-label": "Time against error",
    },
    svg("path", { class: "axis", d: `M${left} ${top - 6}V${bottom}H${right}` }),
    svg("path", { d: curve.map((p, i) => `${i ? "L" : "M"}${x(p)} ${y(p)}`).join("") }),
    curve.map(dot),
    label(left - 8, top + 4, "end", duration(slowest)),
    label(left - 8, bottom - 6, "end", duration(fastest)),
    label(left, bottom + 14, "middle", "0"),
    most > least && label(x(first), bottom + 14, "middle", brief(first.error)),
    label(right, bottom + 14, "end", `error ${brief(curve.at(-1).error)}`),
  );
}
