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
  const { text, outcome, overall, race } = headline(model, whole);
  refill(byId("verdict"), text).className = outcome;
  refill(byId("overall"), overall);
  const branch = hasBranches(whole) && !isGuardBranch(model.report) ? ` with ${model.report.when}` : "";
  const figures = [
    race?.calls > 1 && [duration(race.ms), `the mean of your ${race.calls} calls`],
    race?.calls === 1 && race !== model.race && [duration(race.ms), "your call"],
    (race !== model.race || !(race?.calls > 1)) && [duration(model.ms), `a call${branch}${at(model.point)}`],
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

const hasBranches = ({ branches = [] }) => !branches.every(isGuardBranch);

// The verdict, or else what is known of the branch and the size that were chosen.
function headline(model, whole) {
  const { report, point } = model,
    { speedup } = whole;
  if (!speedup) return VERDICT;
  const first = hasBranches(whole) && !speedup.calls ? `For ${whole.when}: ` : "";
  if (model.isOpening(whole)) return { ...VERDICT, text: first + VERDICT.text, race: speedup };
  const overall = `${speedup.calls ? "In all: " : first || "Over all sizes: "}${VERDICT.text}`;
  const said = (where, race) => ({ text: `${where}: ${race.line}`, outcome: race.outcome, overall, race });
  if (report.traffic && point === report.points?.[0]) return said(`For ${report.when}`, report.traffic);
  const where =
    report !== whole || hasBranches(whole) ? `For ${report.when}${at(point)}` : `At ${sizesOf(point)}`;
  if (model.race) return said(where, model.race);
  const why = speedup.calls ? "not raced by itself, since the race was on your calls" : "not raced against an engine";
  return { text: `${where}: ${why}.`, outcome: "unraced", overall };
}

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
