// Why a backend does not run a node. Each answer claims only what the report shows.

class Reasons {
  constructor(model) {
    const { report, placed } = model,
      order = [...model.nodes.values()];
    const named = (row) => ({ ...row, nodes: row.nodes.map((name) => model.nodes.get(name)) });
    const inRuns = (runs) =>
      (runs.match(/[^,]+/g) ?? []).flatMap((run) => {
        const [first, last = first] = run.split("-").map(Number);
        return order.slice(first, last + 1);
      });
    const numbered = (row) => ({ ...row, nodes: inRuns(row.nodes) });
    // A report from before `reasons` has only the candidates that start where a group does.
    const { pins = {}, unimported = {}, backends = {} } = report.reasons ?? {};
    this.model = model;
    this.inRuns = inRuns;
    this.pins = new Map(Object.entries(pins));
    this.unimported = new Map(Object.entries(unimported));
    this.reach = new Map(
      Object.entries(backends).map(([name, own]) => [
        name,
        { ...own, able: new Set(inRuns(own.able)) },
      ]),
    );
    const timed = [
      ...placed.groups.flatMap((group) => group.alternatives).map(named),
      ...(placed.timed ?? []).map(numbered),
    ];
    this.timed = byNode(timed.map(beside));
    this.rejected = byNode([
      ...report.rejected.map(named),
      ...[...this.reach].flatMap(([backend, { refused }]) =>
        refused.map((row) => ({ ...numbered(row), backend })),
      ),
    ]);
  }

  // The most telling first: failures anywhere in the group, then its total, then the asked nodes'.
  answers(backend, asked) {
    const [{ group }] = asked,
      total = group.totals?.find((each) => each.backend === backend);
    const causes = (nodes) => nodes.map((node) => ({ node, ...this.cause(backend, node) }));
    const own = causes(asked),
      failedOn = own.some(({ row }) => row && hasFailed(row));
    const others = group.members.length > asked.length && !failedOn ? causes(group.members) : [];
    // The total stands for the times of the group's parts.
    const kept = own.filter(({ rival }) => !(total && rival && asked.length > 1));
    const answers = [
      ...this.gathered(others.filter(({ row }) => row && hasFailed(row)), "another node of this group"),
      ...this.gathered(kept),
    ];
    if (total) answers.push({ text: this.total(total, group), nodes: asked, rows: [], rank: TOTAL });
    return answers.sort((a, b) => a.rank - b.rank);
  }

  // One answer for each set of nodes that has the same one.
  gathered(causes, subject) {
    return [...grouped(causes, (each) => each.key).values()].map((same) => {
      const own = same.map((each) => each.node),
        rows = distinct(same.map((each) => each.row).filter(Boolean));
      const nodes = rows.length ? distinct(rows.flatMap((row) => row.nodes)) : own;
      const them = subject ?? (own.length > 1 ? "these nodes" : "this node");
      const rank = rows.some(hasFailed) ? FAILURE : same[0].rival ? TIME : OBSTACLE;
      return { text: same[0].words(them, own, subject ? own : nodes), nodes, rows, rank };
    });
  }

  cause(backend, node) {
    const plain = (words) => ({ key: words("", [], []), words });
    const its = (index) => (index.get(node) ?? []).filter((row) => row.backend === backend);
    const reach = this.reach.get(backend),
      pin = this.pins.get(node.name);
    if (backend === node.group.backend)
      return plain((them) => `runs ${them}${pin ? ", as --pin asked" : ""}.`);
    const [rival] = its(this.timed).sort(
      (a, b) => a.held - b.held || b.nodes.length - a.nodes.length || a.cost_ms - b.cost_ms,
    );
    if (rival) return { key: rival, rival, words: (them, own) => this.comparison(rival, them, own) };
    const rows = its(this.rejected).sort((a, b) => a.nodes.length - b.nodes.length);
    const able = reach
      ? reach.able.has(node)
      : this.model.supports.get(node.name)?.includes(backend);
    const row = rows.find(hasFailed) ?? (!able && rows[0]);
    if (row) {
      const verb = hasFailed(row) ? "failed on" : "refused";
      const words = (them, own, all) =>
        `${verb} ${all.length > own.length ? "a group that includes " : ""}${them}: ` +
        sentence(row.reason);
      return { row, ...plain(words) };
    }
    if (able) return plain((them) => `can run ${them}, but ${this.untimed(backend, pin)}`);
    if (!reach) return plain((them) => `cannot run ${them} alone.`);
    if (reach.engine) return plain((them) => `offers no way to run ${them}.`);
    const fault = this.unimported.get(node.name);
    if (fault) return plain((them) => `cannot run ${them}: ${sentence(fault)}`);
    return plain((_, own) => {
      const ops = distinct(own.map((each) => each.op));
      return `${reach.unmatched} ${listed(ops, 6, "or")} here, alone or with other nodes.`;
    });
  }

  untimed(backend, pin) {
    const { report, placed, farBehind } = this.model,
      reach = this.reach.get(backend);
    if (!reach) return "this report is from an earlier version, and has no time for that.";
    if (pin) return `--pin asked for ${pin}.`;
    if (!reach.competes) return ONLY_IN_GAPS;
    if (report.reasons.replayed) return "was not timed here, since --placement was given.";
    const why = [
      farBehind.has(backend) && "Its costs on the rest of the model put it far behind.",
      placed.shortlisted &&
        "In a model this large, only the candidates that are expected to gain are timed. " +
          "--search evolution times them all.",
    ];
    return ["was not timed here.", ...why.filter(Boolean)].join(" ");
  }

  // What a backend takes for a whole group, in several candidates.
  total(given, group) {
    const rival = beside({ ...given, nodes: this.inRuns(given.nodes) }),
      { nodes, held, groups, parts, helpers, cost_ms } = rival;
    const what =
      held > nodes.length
        ? `${nodes.length} of the ${held} nodes of ${groups.length > 1 ? "this group and its neighbours" : "this group"}`
        : groups.length > 1
          ? `this group and ${counted(groups.length - 1, "neighbour")}`
          : `all ${group.members.length} nodes of this group`;
    const helped = Object.entries(helpers).map(([name, count]) => `${called(name)} on ${counted(count, "node")}`);
    return (
      `was timed on ${what}, in ${parts} parts${helped.length ? `, with ${listed(helped, 3)}` : ""}: ` +
      `${duration(cost_ms)} in all${this.against(rival)}`
    );
  }

  comparison(rival, them, own) {
    const { backend, nodes, held, cost_ms } = rival;
    const what =
      nodes.length === own.length
        ? them
        : nodes.length === this.model.nodes.size
          ? "the whole model"
          : `${article(nodes.length)} ${nodes.length}-node ${this.reach.get(backend)?.engine ? "region" : "group"} that includes ${them}`;
    // Where there is a total, that is what compares with the group.
    const summed = held > nodes.length && own[0].group.totals?.some((each) => each.backend === backend);
    return `was timed on ${what}: ${duration(cost_ms)}${summed ? "." : this.against(rival)}`;
  }

  against(rival) {
    const { nodes, groups, held, cost_ms } = rival,
      several = groups.length > 1;
    const against = `, against ${duration(costOf(groups))} for the chosen group${several ? "s" : ""}`;
    if (held > nodes.length)
      return `${against}, which also run${several ? "" : "s"} ${counted(held - nodes.length, "other node")}.`;
    return cost_ms < costOf(groups) ? `${against}. ${this.whyLost(rival)}` : `${against}.`;
  }

  // Of a rival that costs less than the groups that it would replace.
  whyLost({ backend, lost }) {
    if (!lost) return "This report is from an earlier version, and does not say why it lost.";
    const { cause, ms, chosen, error, share } = lost;
    const saving = `It would save ${percent(share)} of the time`;
    return {
      replayed: () => "It was not considered, since --placement was given.",
      barred: () =>
        this.reach.get(backend).competes ? "A --pin rules it out." : `It ${ONLY_IN_GAPS}`,
      copies: () => "It would copy a stream's cache on every call, which costs more with each token.",
      unfit: () => "It does not fit between the groups around it, in their layouts and their order.",
      overheads: () =>
        `With the layout conversions${this.reach.get(backend).engine ? " and the handover" : ""} ` +
        `that it needs here, the model would take ${duration(ms)} longer.`,
      error: () =>
        error === null
          ? "It rounds, and gains too little to be worth any of the budget."
          : `It would add an error of ${brief(error)}, against ${chosen ? brief(chosen) : "none"}, ` +
            "and the budget went to the layers where it saves the most.",
      race: () =>
        ms >= chosen
          ? `A whole module with it lost a race: ${duration(ms)}, against ${duration(chosen)}.`
          : `A whole module with it took ${duration(ms)}, against ${duration(chosen)}: too small a ` +
            "gain to be worth another placement, library or rounding.",
      sizes: () => `${saving} at this size, but this placement was chosen at another, and serves both.`,
      unraced: () =>
        `${saving}, ${share < 0.01 ? "which is too little for a race to confirm" : "but the search ended before a race confirmed that"}.`,
    }[cause]();
  }
}

const [FAILURE, TOTAL, OBSTACLE, TIME] = [0, 1, 2, 3]; // the order of a backend's answers
const hasFailed = (row) => "variant" in row; // a refused match has none
const ONLY_IN_GAPS =
  "is only used where another backend cannot be. Name it in --backends to let it compete.";

const article = (count) => (/^(8|(11|18)(\d{3})*$)/.test(count) ? "an" : "a");

// A candidate with the chosen groups that it overlaps, and how many nodes those hold.
function beside(candidate) {
  const groups = distinct(candidate.nodes.map((node) => node.group));
  return { ...candidate, groups, held: sum(groups, (group) => group.members.length) };
}

function byNode(rows) {
  const index = new Map();
  for (const row of rows)
    for (const node of row.nodes) (index.get(node) ?? index.set(node, []).get(node)).push(row);
  return index;
}
