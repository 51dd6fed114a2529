// What is selected: for a group, what it holds and why it went where it did.

// `node` is the one of its nodes that was asked for, if any.
function details(model, actions, vertex, node, open) {
  const { kind, step, value } = vertex;
  const button = (label, onclick, name) =>
    html("button", { onclick, "aria-label": name, "data-key": name ?? label }, label);
  const bar = html(
    "nav",
    {},
    button("← Overview", actions.close),
    step?.members.length > 1 &&
      button(open ? "Fold" : "Unfold", () => actions.toggle(step), "Fold or unfold its nodes"),
    html(
      "div",
      { class: "buttons" },
      button("‹", () => actions.advance(-1), "Previous step"),
      button("›", () => actions.advance(1), "Next step"),
    ),
  );
  if (!step) {
    const errors = new Map(Object.entries(model.report.max_error));
    const pairs = [
      ["Type", model.type(value)],
      ["Relative error", kind === "output" && errors.get(value)?.toExponential(1)],
    ];
    return [
      bar,
      html("h2", {}, `${kind === "input" ? "Input" : "Output"} ${value}`),
      facts(pairs),
      neighbours(actions, vertex),
    ];
  }
  const cost = [
    "Cost",
    `${duration(step.cost_ms)}, ${percent(step.cost_ms / model.total)} of the whole${model.at}`,
  ];
  if (kind === "conversion") {
    const pairs = [["Value", value], ["Type", model.type(value)], ["Layout", step.title], cost];
    return [bar, html("h2", {}, "Layout conversion"), facts(pairs), neighbours(actions, vertex)];
  }
  const nodes = node ? [node] : step.members;
  const answers = distinct([step.backend, ...model.backends]).map((backend) => [
    backend,
    model.reasons.answers(backend, nodes),
  ]);
  const cited = new Set(answers.flatMap(([, own]) => own.flatMap((answer) => answer.rows)));
  const refused = distinct(nodes.flatMap((each) => model.reasons.rejected.get(each) ?? [])).filter(
    (row) => !cited.has(row),
  );
  return [
    bar,
    html("h2", {}, `Group ${step.id}: ${step.title}`),
    facts([
      [
        "Backend",
        [swatch(model, step.backend), [step.backend, OWN.get(step.backend)].filter(Boolean).join(": ")],
      ],
      ["Pattern", step.pattern],
      ["Variant", step.variant],
      ["Format", [step.precision, step.rounding].filter(Boolean).join(", ")],
      ["Error at the outputs", step.error > 0 && brief(step.error)],
      ["Guard", step.guarded && "It checks its values, and a call that fails takes plain kernels."],
      cost,
    ]),
    node && section("This node", nodeCard(model, node)),
    step.bodies && section("Inside", step.bodies.map((groups, i) => subgraph(model, groups, i))),
    section(
      "Why not another backend?",
      answers.map(([backend, own]) => backendAnswers(model, backend, own, nodes)),
    ),
    step.alternatives.length > 0 && section("Alternatives", alternatives(model, step)),
    refused.length > 0 && section("Other refusals", refusals(model, refused)),
    section("Values", ports(model, step)),
    section(
      counted(step.members.length, "node"),
      abridged(step.members, 20, (each) => nodeCard(model, each)),
    ),
  ];
}

// The groups of one arm of a branch, or of a loop's body.
function subgraph(model, groups, index) {
  const card = ({ backend, pattern, variant, nodes }) =>
    html(
      "div",
      { class: "card" },
      html(
        "span",
        { class: "head" },
        swatch(model, backend),
        html("b", {}, backend),
        `${pattern} ${variant}`,
      ),
      html("span", { class: "name note" }, listed(nodes, 3)),
    );
  return [html("h4", {}, `Subgraph ${index + 1}`), abridged(groups, 6, card)];
}

function neighbours(actions, { ins, outs }) {
  const link = (vertex) =>
    html("button", { class: "link", onclick: () => actions.visit(vertex) }, spoken(vertex));
  return [
    ins.length > 0 &&
      section(
        "From",
        ins.map((edge) => link(edge.from)),
      ),
    outs.length > 0 &&
      section(
        "To",
        abridged(outs, 12, (edge) => link(edge.to)),
      ),
  ];
}

function ports(model, { inputs, outputs, layouts }) {
  const rows = [...inputs, ...outputs].map((name, i) => [
    i < inputs.length ? "in" : "out",
    name,
    layouts[i],
  ]);
  return abridged(rows, 8, ([side, name, layout]) =>
    html(
      "div",
      { class: "card" },
      html(
        "span",
        { class: "head" },
        html("b", {}, side),
        model.type(name),
        html("span", { class: "note" }, layout),
      ),
      html("span", { class: "name" }, name),
    ),
  );
}

function nodeCard(model, node) {
  const shapes = (constant) =>
    node.inputs
      .filter((name) => model.values.get(name).constant === constant)
      .map((name) => model.shape(name));
  const flow = `${shapes(false).join(", ")} → ${node.outputs.map((name) => model.shape(name)).join(", ")}`;
  const settings = Object.entries(node.attributes ?? {}).map(([key, text]) => `${key}=${text}`);
  return html(
    "div",
    { class: "card node" },
    html("span", { class: "head" }, html("b", {}, node.op), flow),
    html("span", { class: "name" }, node.name),
    facts([
      ["Constants", shapes(true).join(", ")],
      ["Attributes", settings.join("  ")],
      ["Runs alone on", model.supports.get(node.name)?.join(", ") || "no backend"],
    ]),
  );
}

function alternatives(model, group) {
  const sameNodes = (other) =>
    other.nodes.length === group.nodes.length &&
    other.nodes.every((name, i) => name === group.nodes[i]);
  const rivals = [group, ...group.alternatives.filter(sameNodes)].sort(
    (a, b) => a.cost_ms - b.cost_ms,
  );
  const regrouped = group.alternatives.filter((other) => !sameNodes(other));
  const kinds = grouped(regrouped, (other) => JSON.stringify([other.backend, other.nodes]));
  const others = [...kinds.values()].map(([fastest]) => fastest);
  const longest =
    1.1 * greatest(rivals, (rival) => (rival.cost_ms <= 3 * group.cost_ms ? rival.cost_ms : 0));
  const sameLayouts = (other) => String(other.layouts) === String(group.layouts);
  const row = (rival) => {
    const chosen = rival === group,
      remark = chosen ? "chosen" : times(group.cost_ms / rival.cost_ms);
    const bar = [[model.paint(rival.backend), Math.min(1, rival.cost_ms / longest)]];
    const about = [
      rival.pattern !== group.pattern && rival.pattern,
      rival.variant,
      !sameLayouts(rival) && `layouts: ${rival.layouts.join(", ")}`,
    ];
    return html(
      "div",
      { class: `row rival${chosen ? " chosen" : ""}${rival.cost_ms > longest ? " cut" : ""}` },
      barCells(rival.backend, bar, duration(rival.cost_ms), remark),
      html("span", { class: "note about" }, about.filter(Boolean).join(" · ")),
      rival.cost_ms < group.cost_ms && html("span", { class: "why" }, model.reasons.whyLost(rival)),
    );
  };
  const cheaper = rivals.filter((rival) => rival.cost_ms < group.cost_ms);
  // One backend's many variants must not hide another's best, nor another cause of losing.
  const kindOf = (rival) => `${rival.backend} ${rival.precision} ${rival.lost?.cause}`;
  const bests = [...grouped(rivals, kindOf).values()].map(([best]) => best);
  const first = rivals.filter((rival) => rival === group || bests.includes(rival));
  const said =
    rivals.length === 1
      ? "No other candidate was measured for exactly these nodes."
      : cheaper.length
        ? `Of ${rivals.length} candidates for these nodes, ${cheaper.length} measured faster.`
        : `The fastest of ${rivals.length} candidates for these nodes.`;
  const shown = distinct([...first, ...rivals.filter((rival) => !cheaper.includes(rival)).slice(0, 3)]);
  return [
    html("p", {}, said),
    rivals.length > 1 &&
      abridged(distinct([...rivals.filter((r) => shown.includes(r)), ...rivals]), shown.length, row),
    rivals.length > 1 && note("× is speed against the chosen one, so more is faster."),
    others.length > 0 && [
      html("h4", {}, "Other groupings from the same first node"),
      abridged(others, 4, (other) => grouping(model, other)),
    ],
  ];
}

// Where a candidate would replace whole groups, their cost is the one to compare it with.
function grouping(model, other) {
  const groups = distinct(other.nodes.map((name) => model.nodes.get(name).group));
  const whole = sum(groups, (group) => group.members.length) === other.nodes.length;
  const against = whole ? `, which cost ${duration(costOf(groups))} as placed` : ", and not whole groups";
  return html(
    "div",
    { class: "card" },
    html(
      "span",
      { class: "head" },
      swatch(model, other.backend),
      html("b", {}, other.backend),
      html("span", { class: "value" }, duration(other.cost_ms)),
    ),
    html(
      "span",
      { class: "note" },
      `${other.pattern} ${other.variant}`.trim() +
        `: ${counted(other.nodes.length, "node")}${against}`,
    ),
    whole &&
      other.cost_ms < costOf(groups) &&
      html("span", { class: "why" }, model.reasons.whyLost(other)),
  );
}

// An answer names its nodes, unless they are just those that were asked about.
function backendAnswers(model, backend, answers, asked) {
  const said = ({ text, nodes, rows }) =>
    html(
      "div",
      { class: "answer" },
      html("p", {}, swatch(model, backend), html("b", {}, called(backend)), ` ${text}`),
      (rows.length > 0 || nodes.length < asked.length) && nodeNames(nodes),
    );
  return html("div", { class: "card", "data-backend": backend }, abridged(answers, 3, said));
}

const nodeNames = (nodes) =>
  abridged(nodes, 2, (node) => html("div", { class: "name note" }, node.name));

function refusals(model, rows) {
  return abridged(refusalKinds(rows), 3, (all) =>
    html(
      "div",
      { class: "card" },
      refusal(model, all[0], listed(distinct(all.map((row) => row.pattern ?? "")), 3)),
      nodeNames(distinct(all.flatMap((row) => row.nodes))),
    ),
  );
}
