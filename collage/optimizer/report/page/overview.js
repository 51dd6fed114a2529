// The whole module: its figures, where the time goes, and how it was found.

function drawHeader(model) {
  const { environment, max_error, tolerance, budget } = model.report;
  const threads = environment.target === "cpu" && counted(environment.threads, "thread");
  const formats = budget
    ? distinct(model.groups.map((group) => group.precision)).sort()
    : [environment.precision];
  refill(
    byId("machine"),
    [environment.device, threads, formats.join(", ")].filter(Boolean).join(" · "),
  );
  const error = greatest(Object.values(max_error), (value) => value ?? NaN);
  const figures = [
    [duration(model.ms), `a call${model.at}`],
    [counted(model.groups.length, "group"), `of ${counted(model.nodes.size, "node")}`],
    budget
      ? [brief(budget.error), `error, ${budget.max_error} allowed`]
      : [
          error ? error.toExponential(1) : error === 0 ? "0" : "unknown",
          tolerance.unchecked
            ? "error, not closely checked"
            : `error, ${Number(tolerance.rtol.toPrecision(2)).toExponential()} allowed`,
        ],
  ];
  refill(
    byId("figures"),
    figures.map(([figure, name]) => html("div", {}, html("dt", {}, name), html("dd", {}, figure))),
  );
}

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
    html("span", { class: "note caption" }, "Cost in execution order"),
  );
}

function overview(model, actions) {
  return [
    model.speedup && section("Against the engines", engineRace(model)),
    model.point && section("Sizes", sizesAccount(model, actions)),
    model.report.budget && section("Precision", budgetAccount(model, actions)),
    section("Time by backend", backendTimes(model, actions)),
    section("Groups by cost", dearestSteps(model, actions)),
    section("Time by layer", layerTree(model, actions, model.groups, 0)),
    section("Time by operator", operatorTimes(model, actions)),
    section("Each backend alone, inside Collage", baselineRace(model)),
    section("Search", searchCourse(model.report)),
    model.report.notes?.length > 0 && section("Notes", model.report.notes.map(note)),
    model.report.rejected.length > 0 && section("Refusals", allRefusals(model, actions)),
    section("Environment", environmentFacts(model.report)),
    section("Keys", facts(KEYS)),
  ];
}

const KEYS = [
  ["/", "Search. Enter goes to the next match. backend:NAME, op:NAME, format:NAME and #ID are exact."],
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
    handover = model.placed.predicted_ms - model.total;
  const besides = handover > 1e-6 ? `, and ${duration(handover)} for entering engines` : "";
  return [
    rows.map(([backend, steps]) =>
      searchRow(model, actions, backend, steps, costOf(rows[0][1]), backendQuery(backend)),
    ),
    note(
      `Each step timed by itself${model.at}: ${duration(model.total)} in all${besides}. ` +
        `A whole call takes ${duration(model.ms)}.${gap(model.total + (handover || 0), model.ms)}`,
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
    const where = isGroup ? step.place || step.nodes[0] : step.value;
    return html(
      "button",
      { class: "row", title: label, onclick: () => actions.select(step), ...marking(actions, [step]) },
      costCells(model, label, [step], steps[0].cost_ms),
      html("span", { class: "note about label" }, `${step.backend} · ${where}`),
    );
  });
}

function operatorTimes(model, actions) {
  const rows = [...grouped(model.groups, (group) => group.lead)].sort(
    (a, b) => costOf(b[1]) - costOf(a[1]),
  );
  return [
    abridged(rows, 6, ([op, groups]) =>
      searchRow(model, actions, op, groups, costOf(rows[0][1]), `op:${op}`),
    ),
    note("A group counts under its main operator."),
  ];
}

// Groups under their layers, from `depth` parts on.
function layerTree(model, actions, groups, depth) {
  const branches = [...grouped(groups, (group) => group.path[depth] ?? group).values()];
  const longest = greatest(branches, costOf),
    [first] = groups;
  if (branches.length === 1 && groups.length > 1)
    return layerTree(model, actions, groups, depth + 1);
  const label = (text) => html("bdi", {}, text.replace(/^[/.]+/, ""));
  return abridged(first ? branches : [], 16, (own) => {
    const { path, place, nodes, title } = own[0];
    if (own.length === 1) {
      const name =
        (path.length > depth || !path.length) && place
          ? place
          : path.length || nodes.length > 1
            ? title
            : nodes[0];
      const settings = {
        class: "row leaf",
        title: nodes[0],
        onclick: () => actions.select(own[0]),
        ...marking(actions, own),
      };
      return html("button", settings, costCells(model, label(name), own, longest));
    }
    let end = depth + 1;
    while (end < path.length && own.every((group) => group.path[end] === path[end])) end++;
    // A part that goes on as "layer.3" belongs with its number, not with the layer above.
    if (end > depth + 1 && own.some((group) => group.path[end]?.startsWith("."))) end--;
    const name = path.slice(0, end).join("");
    const summary = html(
      "summary",
      {
        class: "row",
        title: name,
        onclick: () => actions.selectLayer(own, summary),
        ...marking(actions, own),
      },
      costCells(model, label(name), own, longest),
    );
    // A branch with nearly all of the time says nothing until it is open.
    const branch = html("details", { open: !depth && costOf(own) > 0.8 * model.total }, summary);
    const grow = () =>
      branch.open &&
      branch.children.length < 2 &&
      branch.append(layerTree(model, actions, own, end));
    branch.addEventListener("toggle", grow);
    grow();
    return branch;
  });
}

function searchCourse({ search = {}, measured, cached, optimize_seconds, exact, points }) {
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
      ["Candidates", `${measured} measured, ${cached} from the cache`],
      [
        "By parts",
        exact ? "the exact optimum" : "the best states only, since the graph is very wide",
      ],
      ["As a whole", generations.length ? `${tried}: ${outcome}` : "not refined"],
      ["Stopped", search.stopped],
      ["Took", optimize_seconds && `${Math.round(optimize_seconds)} s`],
    ]),
  ];
}

function allRefusals(model, actions) {
  const kinds = [
    ...grouped(model.report.rejected, (row) => `${row.backend} ${row.reason}`).values(),
  ];
  return abridged(
    kinds.sort((a, b) => b.length - a.length),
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

function refusal(model, { backend, reason }, remark) {
  return [
    html(
      "span",
      { class: "head" },
      swatch(model, backend),
      html("b", {}, backend),
      html("span", { class: "note" }, remark),
    ),
    html("span", {}, reason),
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
