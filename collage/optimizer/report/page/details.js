// What is selected: for a group, what it holds and why it went where it did.

function details(model, actions, vertex, open) {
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
  const nodes = vertex.node ? [vertex.node] : step.members;
  const answers = distinct([step.backend, ...model.backends]).map((backend) => [
    backend,
    model.reasons.answers(backend, nodes),
  ]);
  const cited = new Set(answers.flatMap(([, own]) => own.flatMap((answer) => answer.rows)));
  const refused = distinct(nodes.flatMap((node) => model.reasons.rejected.get(node) ?? [])).filter(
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
      cost,
    ]),
    vertex.node && section("This node", nodeCard(model, vertex.node)),
    section(
      "Why not another backend?",
      answers.map(([backend, own]) => backendAnswers(model, backend, own, nodes)),
    ),
    step.alternatives.length > 0 && section("Alternatives", alternatives(model, step)),
    refused.length > 0 && section("Other refusals", refusals(model, refused)),
    section("Values", ports(model, step)),
    section(
      counted(step.members.length, "node"),
      abridged(step.members, 20, (node) => nodeCard(model, node)),
    ),
  ];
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
    );
  };
  const cheaper = rivals.filter((rival) => rival.cost_ms < group.cost_ms);
  // One backend's many variants must not hide another's best.
  const isBest = (rival) => rival === rivals.find((other) => other.backend === rival.backend);
  const first = rivals.filter((rival, i) => i < 3 || i <= rivals.indexOf(group) || isBest(rival));
  return [
    html("p", {}, verdict(model, group, rivals, cheaper, cheaper.some(sameLayouts))),
    abridged([...first, ...rivals.filter((rival) => !first.includes(rival))], first.length, row),
    rivals.length > 1 && note("× is speed against the chosen one, so more is faster."),
    others.length > 0 && [
      html("h4", {}, "Other groupings from the same first node"),
      abridged(others, 4, (other) => grouping(model, other)),
    ],
  ];
}

// The report holds the costs, not the search's reasons, so this claims only what those show.
function verdict(model, group, rivals, cheaper, likeForLike) {
  if (rivals.length === 1) return "No other candidate was measured for exactly these nodes.";
  if (!cheaper.length) return `The fastest of ${rivals.length} candidates for these nodes.`;
  const ahead = `By itself, ${cheaper[0].backend}${cheaper[0].variant && ` (${cheaper[0].variant})`} is ${duration(group.cost_ms - cheaper[0].cost_ms)} faster.`;
  if ("rounding" in cheaper[0]) return `${ahead} It rounds, and the choice also counts its error.`;
  if (!likeForLike) return `${ahead} It uses other layouts, and converting them costs time too.`;
  return `${ahead} ${alsoCounted(model)}`;
}

// Where a candidate would replace whole groups, their cost is the one to compare it with.
function grouping(model, other) {
  const groups = distinct(other.nodes.map((name) => model.nodes.get(name).group));
  const whole = sum(groups, (group) => group.members.length) === other.nodes.length;
  const against = whole ? `, which cost ${duration(costOf(groups))} as placed` : "";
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
  const kinds = [...grouped(rows, (row) => `${row.backend} ${row.reason}`).values()];
  return abridged(kinds, 3, (all) =>
    html(
      "div",
      { class: "card" },
      refusal(model, all[0], listed(distinct(all.map((row) => row.pattern ?? "")), 3)),
      nodeNames(distinct(all.flatMap((row) => row.nodes))),
    ),
  );
}
