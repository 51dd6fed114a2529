// The whole module: its figures, where the time goes, and how it was found.

function drawLegend(model, actions) {
  const entry = ([backend, steps]) =>
    html(
      "button",
      { onclick: () => actions.search(backendQuery(backend)), ...marking(actions, steps) },
      swatch(model, backend),
      backend,
      backend === TILED && ` (${OWN.get(TILED)})`,
      html("span", { class: "note" }, counted(steps.length, "step")),
    );
  refill(
    byId("legend"),
    byBackend(model.steps).map(entry),
    html("span", { class: "note caption" }, `Cost in execution order${model.at}`),
  );
}

function overview(model, reports, actions) {
  const { report, groups } = model,
    [whole] = reports,
    place = reports.indexOf(report);
  const race = engineRace(model, whole);
  return [
    isGuardBranch(report) &&
      section(capitalized(GUARD_BRANCH), guardAccount(reports[place - 1], actions)),
    race && section("Against the engines", race),
    (report.could_read || report.rewrites?.some((each) => each.matched !== false)) &&
      section("Rewrites", rewritesAccount(model, reports[place + 1], actions)),
    report.notes?.length > 0 && section("Notes", distinct(report.notes).map(note)),
    model.point && section("Sizes", sizesAccount(model, actions)),
    report.budget && section("Precision", budgetAccount(model, actions)),
    section("Time by backend", backendTimes(model, actions)),
    section("Groups by cost", dearestSteps(model, actions)),
    groups.length > 1 && [
      section("Time by layer", layerTree(model, actions, groups, 0)),
      section("Time by operator", operatorTimes(model, actions)),
    ],
    section("Each backend alone, inside Collage", baselineRace(model, race)),
    section("Search", searchCourse(report, whole)),
    report.rejected.length > 0 && section("Refusals", allRefusals(model, actions)),
    section("Environment", environmentFacts(model.report)),
    section("Keys", facts(KEYS)),
  ];
}

const KEYS = [
  ["/", "Search. Enter goes through the matches. backend:NAME, op:NAME, format:NAME and #ID are exact."],
  ["Arrows", "Move through the graph. With Shift, pan."],
  ["N, P", "The next and the previous step, in execution order."],
  ["Enter", "Show a group's nodes, or fold them. A double click does too."],
  ["+, −, 0", "Zoom in, zoom out, fit."],
  ["Esc", "Back to this overview."],
];

// Pointing at a row marks its steps in the graph.
function marking(actions, steps) {
  const [on, off] = [() => actions.preview(steps), () => actions.preview(null)];
  return { onpointerenter: on, onpointerleave: off };
}

function searchRow(model, actions, label, steps, longest, query) {
  const settings = {
    class: "row",
    title: label,
    onclick: () => actions.search(query),
    ...marking(actions, steps),
  };
  return html("button", settings, costCells(model, label, steps, longest));
}

const backendQuery = (backend) => `backend:${backend.split(" ").pop()}`;

function backendTimes(model, actions) {
  const rows = byBackend(model.steps),
    handover = model.placed.predicted_ms - model.total,
    call = model.timeAt(model.priced);
  const besides = handover > 1e-6 ? `, and ${duration(handover)} for entering engines` : "";
  return [
    rows.map(([backend, steps]) =>
      searchRow(model, actions, backend, steps, costOf(rows[0][1]), backendQuery(backend)),
    ),
    note(
      `Each step timed by itself${model.at}: ${duration(model.total)} in all${besides}. ` +
        `A whole call takes ${duration(call)}.${gap(model.total + (handover || 0), call)}`,
    ),
    model.backends.filter((name) => OWN.has(name)).map((name) => note(`${name} is ${OWN.get(name)}.`)),
  ];
}

// The backends that a new user cannot know by name.
const TILED = "tvm-tiled";
const OWN = new Map([
  [TILED, "Collage's own kernels"],
  ["tvm", "TVM's general kernels, untuned"],
]);

function gap(parts, whole) {
  if (Math.max(parts / whole, whole / parts) < 1.25) return "";
  return (
    " These differ, so go by the steps' shares. The steps were timed at another moment, with " +
    "other data in the caches, and without the checks that a call makes."
  );
}

function dearestSteps(model, actions) {
  const steps = [...model.steps].sort((a, b) => b.cost_ms - a.cost_ms);
  return abridged(steps, 6, (step) => {
    const isGroup = step.backend !== CONVERSION,
      label = isGroup ? `#${step.id} ${step.title}` : step.title;
    const where = isGroup ? step.main.name : step.value;
    return html(
      "button",
      { class: "row", title: label, onclick: () => actions.select(step), ...marking(actions, [step]) },
      costCells(model, label, [step], steps[0].cost_ms),
      html("span", { class: "note about label" }, `${step.backend} · ${where}`),
    );
  });
}

function operatorTimes(model, actions) {
  const isRegion = ({ backend, members }) =>
    members.length > 1 && model.reasons.reach.get(backend)?.engine;
  const [regions, groups] = [model.groups.filter(isRegion), model.groups.filter((g) => !isRegion(g))];
  const rows = [...grouped(groups, (group) => group.main.op)].sort(
    (a, b) => costOf(b[1]) - costOf(a[1]),
  );
  const besides = ` Engines' regions, which are timed whole, take ${duration(costOf(regions))} more.`;
  return [
    abridged(rows, 6, ([op, own]) =>
      searchRow(model, actions, op, own, costOf(rows[0][1]), `op:${op}`),
    ),
    note(`A group counts under its main operator.${regions.length ? besides : ""}`),
  ];
}

function searchCourse({ search = {}, exact, points }, whole) {
  const { measured, cached, optimize_seconds } = whole,
    all = whole.branches?.length ? ", for all branches" : "";
  const generations = search.generations ?? [],
    gain = generations.at(-1)?.gain ?? 1;
  const round = search.level === "evolution" ? "generation" : "round";
  const tried = `${counted(
    sum(generations, (g) => g.tried),
    "placement",
  )} raced in ${counted(generations.length, round)}`;
  const outcome = gain > 1 ? `${percent(1 - 1 / gain)} less time` : "none was faster";
  return [
    generations.length > 0 && search.winner_ms && searchCurve(search),
    facts([
      ["Shown for", points && sizesOf(points[0])],
      ["Candidates", `${measured} measured, ${cached} from the cache${all}`],
      [
        "By parts",
        exact ? "the exact optimum" : "the best states only, since the graph is very wide",
      ],
      ["As a whole", generations.length ? `${tried}: ${outcome}` : "not refined"],
      ["Stopped", search.stopped],
      ["Took", optimize_seconds && `${Math.round(optimize_seconds)} s${all}`],
    ]),
  ];
}

function allRefusals(model, actions) {
  return abridged(
    refusalKinds(model.report.rejected),
    5,
    (rows) => {
      const names = distinct(rows.flatMap((row) => row.nodes));
      const groups = distinct(names.map((name) => model.nodes.get(name).group));
      const settings = {
        class: "card",
        onclick: () => actions.select(groups[0], model.nodes.get(names[0])),
        ...marking(actions, groups),
      };
      return html(
        "button",
        settings,
        refusal(model, rows[0], counted(rows.length, "time")),
        html("span", { class: "name note" }, listed(names, 3)),
      );
    },
  );
}

// Rows with one backend and reason go together. A failure is rarer than a refusal, and tells more.
const refusalKinds = (rows) =>
  [...grouped(rows, (row) => `${row.backend} ${row.reason}`).values()].sort(
    (a, b) => hasFailed(b[0]) - hasFailed(a[0]) || b.length - a.length,
  );

function refusal(model, row, remark) {
  return [
    html(
      "span",
      { class: "head" },
      swatch(model, row.backend),
      html("b", {}, row.backend),
      hasFailed(row) && html("span", { class: "loss" }, "failed"),
      html("span", { class: "note" }, remark),
    ),
    html("span", {}, row.reason),
  ];
}

function environmentFacts({ environment, reference, latency_ms, points }) {
  const latency = `p50 ${duration(latency_ms.p50)}, p99 ${duration(latency_ms.p99)}`;
  return facts([
    ["Latency", points ? `${latency} at ${sizesOf(points[0])}` : latency],
    ["Target", environment.target],
    ["Checked against", reference],
    ...Object.entries(environment.versions),
  ]);
}
