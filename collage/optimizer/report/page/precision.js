// An error budget: the formats that were placed, and the curve of time against error.

function brief(error) {
  if (typeof error !== "number") return "unknown";
  return error && error < 1e-3 ? error.toExponential(1) : String(+error.toPrecision(2));
}

const narrowFormat = (step) => step?.precision !== "fp32" && step?.precision;

function budgetAccount(model, actions) {
  const { curve, held_out, error, max_error, metric, metric_name } = model.report.budget;
  const rows = [...grouped(model.groups, (group) => group.precision)].sort(
    (a, b) => costOf(b[1]) - costOf(a[1]),
  );
  const measure = metric ? `By ${metric_name ?? "your metric"}, the error` : "The relative L2 error";
  return [
    rows.map(([format, groups]) =>
      searchRow(model, actions, format, groups, costOf(rows[0][1]), `format:${format}`),
    ),
    note(
      `${measure} is ${brief(error)} on ${counted(held_out, "held-out call")}, ` +
        `and ${max_error} is allowed.`,
    ),
    curve.length > 1 && [
      errorCurve(curve),
      facts(
        curve.map((point) => [
          point.least_budget ? `--max-error ${brief(point.least_budget)}` : "No budget",
          `${duration(point.ms)}${point.chosen ? ", this module" : ""}`,
        ]),
      ),
      note(
        "A solid point's error was measured, and a hollow one's is estimated. Times are from the " +
          "groups' costs. Each budget leaves a margin for unseen calls.",
      ),
    ],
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
