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
    this.covers = new Map();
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

  // One answer for each set of these nodes that has the same one. All are in one group.
  answers(backend, asked) {
    const found = asked.map((node) => ({ node, ...this.cause(backend, node) }));
    return [...grouped(found, (each) => each.key).values()].map((same) => {
      const own = same.map((each) => each.node),
        rows = distinct(same.map((each) => each.row).filter(Boolean));
      const nodes = rows.length ? distinct(rows.flatMap((row) => row.nodes)) : own;
      return {
        text: same[0].words(own.length > 1 ? "these nodes" : "this node", own, nodes),
        nodes,
        rows,
      };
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
    // A part of a group says little beside the whole of it.
    const shown = rival && rival.held > rival.nodes.length ? (this.pieced(backend, node.group) ?? rival) : rival;
    if (shown) return { key: shown, words: (them, own) => this.comparison(shown, them, own) };
    const rows = its(this.rejected).sort((a, b) => a.nodes.length - b.nodes.length);
    const able = reach
      ? reach.able.has(node)
      : this.model.supports.get(node.name)?.includes(backend);
    const row = rows.find((row) => "variant" in row) ?? (!able && rows[0]);
    if (row) {
      const verb = "variant" in row ? "failed on" : "refused";
      const words = (them, own, all) =>
        `${verb} ${all.length > own.length ? "a group that includes " : ""}${them}: ` +
        sentence(row.reason);
      return { row, ...plain(words) };
    }
    if (able) return plain((them) => `can run ${them}, but ${this.untimed(reach, pin)}`);
    if (!reach) return plain((them) => `cannot run ${them} alone.`);
    if (reach.engine) return plain((them) => `offers no way to run ${them}.`);
    const fault = this.unimported.get(node.name);
    if (fault) return plain((them) => `cannot run ${them}: ${sentence(fault)}`);
    return plain((_, own) => {
      const ops = distinct(own.map((each) => each.op));
      return `${reach.unmatched} ${listed(ops, 6, "or")} here, alone or with other nodes.`;
    });
  }

  // Some of a backend's candidates that together replace this group, and few others, exactly.
  pieced(backend, group) {
    const key = `${group.id} ${backend}`;
    if (!this.covers.has(key)) this.covers.set(key, this.cover(backend, group));
    return this.covers.get(key);
  }

  cover(backend, group) {
    const wanted = new Set(group.members),
      taken = new Set(),
      parts = [];
    const beyond = (part) => part.nodes.filter((node) => !wanted.has(node)).length;
    for (const node of wanted) {
      if (taken.has(node)) continue;
      const [part] = (this.timed.get(node) ?? [])
        .filter((each) => each.backend === backend && !each.nodes.some((n) => taken.has(n)))
        .sort(
          (a, b) =>
            beyond(a) - beyond(b) || b.nodes.length - a.nodes.length || a.cost_ms - b.cost_ms,
        );
      if (!part) return null;
      parts.push(part);
      for (const own of part.nodes) taken.add(own);
      for (const other of part.groups) for (const own of other.members) wanted.add(own);
      if (wanted.size > group.members.length + MOST_NEIGHBOURS) return null;
    }
    const rounds = parts.some((part) => "rounding" in part) && { rounding: "" };
    const cost_ms = costOf(parts);
    return beside({ backend, nodes: [...wanted], cost_ms, parts: parts.length, ...rounds });
  }

  untimed(reach, pin) {
    if (!reach) return "this report is from an earlier version, and has no time for that.";
    if (pin) return `--pin asked for ${pin}.`;
    if (!reach.competes) return ONLY_IN_GAPS;
    if (Object.keys(this.model.baselines).length) return "was not timed here.";
    return "was not timed here: a run with --placement or --pin times only what those leave open.";
  }

  comparison(rival, them, own) {
    const { backend, nodes, groups, held, cost_ms, parts = 1 } = rival,
      chosen = costOf(groups);
    const reach = this.reach.get(backend),
      several = groups.length > 1;
    const what =
      nodes.length === own.length
        ? them
        : nodes.length === this.model.nodes.size
          ? "the whole model"
          : parts > 1
            ? `${nodes.length} nodes that include ${them}`
            : `${article(nodes.length)} ${nodes.length}-node ${reach?.engine ? "region" : "group"} that includes ${them}`;
    const took = parts > 1 ? `, as ${parts} groups: ${duration(cost_ms)} in all` : `: ${duration(cost_ms)}`;
    const against =
      `was timed on ${what}${took}, against ${duration(chosen)} ` +
      `for the chosen group${several ? "s" : ""}`;
    if (held > nodes.length)
      return `${against}, which also run${several ? "" : "s"} ${counted(held - nodes.length, "other node")}.`;
    if (cost_ms >= chosen) return `${against}.`;
    if ("rounding" in rival) return `${against}. It rounds, and the choice also counts its error.`;
    if (reach && !reach.competes) return `${against}. It ${ONLY_IN_GAPS}`;
    return `${against}. ${alsoCounted(this.model)}`;
  }
}

const MOST_NEIGHBOURS = 48; // nodes outside a group that a comparison with it may take in
const ONLY_IN_GAPS =
  "is only used where another backend cannot be. Name it in --backends to let it compete.";

const alsoCounted = (model) =>
  "The choice also counts layout conversions, entering an engine, and the timing of whole " +
  `modules${model.report.points?.length > 1 ? " at every measured size" : ""}.`;

const article = (count) => (/^(8|(11|18)(\d{3})*$)/.test(count) ? "an" : "a");
const sentence = (text) => (/[.?!]$/.test(text) ? text : `${text}.`);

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
