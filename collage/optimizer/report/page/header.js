// The top of the page. Its first line and its figures are always for the same calls.

const VERDICT = { text: byId("verdict").textContent, outcome: byId("verdict").className };

function drawHeader(model, whole) {
  const { environment, budget } = model.report;
  const threads = environment.target === "cpu" && counted(environment.threads, "thread");
  const formats = budget
    ? distinct(model.groups.map((group) => group.precision)).sort()
    : [environment.precision];
  refill(
    byId("machine"),
    [environment.device, threads, formats.join(", ")].filter(Boolean).join(" · "),
  );
  const { text, outcome, overall } = headline(model, whole);
  refill(byId("verdict"), text).className = outcome;
  refill(byId("overall"), overall);
  const traffic = model.isOpening(whole) && whole.speedup?.calls > 1 && whole.speedup;
  const figures = [
    traffic && [duration(traffic.ms), `the mean of your ${traffic.calls} calls`],
    [duration(model.ms), `a call${at(model.point)}`],
    [counted(model.groups.length, "group"), `of ${counted(model.nodes.size, "node")}`],
    errorFigure(model.report),
  ];
  refill(
    byId("figures"),
    figures
      .filter(Boolean)
      .map(([figure, name]) => html("div", {}, html("dt", {}, name), html("dd", {}, figure))),
  );
}

// The verdict, or else what is known of the branch and the size that were chosen.
function headline(model, whole) {
  const { report, point, race } = model,
    { speedup, branches = [] } = whole;
  const branch = report !== whole || branches.some((each) => !isGuardBranch(each));
  if (!speedup) return VERDICT;
  if (model.isOpening(whole))
    return { ...VERDICT, text: (branch && !speedup.calls ? `For ${whole.when}: ` : "") + VERDICT.text };
  const overall =
    (speedup.calls || report === whole) &&
    `${speedup.calls ? "In all" : "Over all sizes"}: ${VERDICT.text}`;
  const where = branch ? `For ${report.when}${at(point)}` : `At ${sizesOf(point)}`;
  if (race) return { text: `${where}: ${race.line}`, outcome: race.outcome, overall };
  const parts = (speedup.parts ?? []).filter((part) => isOfBranch(part, report));
  if (parts.length === 1 && point === report.points?.[0])
    return { text: `For ${parts[0].when}: ${parts[0].line}`, outcome: parts[0].outcome, overall };
  return { text: `${where}: not raced against an engine by itself.`, outcome: "unraced", overall };
}

const isOfBranch = (part, { when }) => Boolean(when) && `${part.when}, `.startsWith(`${when}, `);

function errorFigure({ max_error, tolerance, budget }) {
  if (budget) return [brief(budget.error), `error, ${budget.max_error} allowed`];
  const error = greatest(Object.values(max_error), (value) => value ?? NaN);
  return [
    error ? error.toExponential(1) : error === 0 ? "0" : "unknown",
    tolerance.unchecked
      ? "error, not closely checked"
      : `error, ${Number(tolerance.rtol.toPrecision(2)).toExponential()} allowed`,
  ];
}
