// One placement of a report, indexed. A step is a group or a layout conversion: something that takes time.

const COLOURS = "#2f7fe0 #d6539b #12a37f #ef8a17 #9467e0 #8d6e63 #d94747 #b3a014 #1ba8c4".split(
  " ",
);
const CONVERSION = "layout conversion";
// A group's main operator is the first of the weightiest kind that it has.
const WEIGHTY = [
  /Conv|MatMul|Gemm|Attention|Einsum|LSTM|GRU|RNN/,
  /Pool|Softmax|Norm|Reduce|Resize|Concat/,
  /^/,
];
const weight = (op) => WEIGHTY.findIndex((kind) => kind.test(op));

class Model {
  // It shows a call at `point`. `earlier` are the backends that have their colours already.
  constructor(report, point = report.points?.[0], earlier = []) {
    // A placement's costs are at the first point that it serves.
    const priced = report.points?.find((each) => each.placement === point.placement);
    const isFirst = priced === report.points?.[0];
    const placed = isFirst ? report : report.placements[point.placement];
    const { baselines, far_behind = {} } = isFirst ? report : priced;
    Object.assign(this, { report, point, priced, isFirst, placed, baselines });
    this.farBehind = new Map(Object.entries(far_behind));
    this.at = at(priced);
    this.race = this.raceAt(point);
    this.ms = this.timeAt(point);
    this.values = new Map(Object.entries(report.graph.values));
    this.nodes = new Map(report.graph.nodes.map((node) => [node.name, { ...node }]));
    this.supports = new Map(Object.entries(report.supports));
    this.groups = placed.groups.map((group) => this.indexed(group));
    // The layer that holds the whole model says nothing of where a group is.
    const depth = sharedPath([...this.nodes.values()]).length;
    for (const group of this.groups) group.place = placeOf(group, depth);
    this.conversions = placed.conversions.map((conversion) => ({
      ...conversion,
      backend: CONVERSION,
      title: `${conversion.from} → ${conversion.to}`,
      members: [],
    }));
    const before = grouped(this.conversions, (conversion) => conversion.before);
    this.steps = [...this.groups, undefined].flatMap((group, i) => [
      ...(before.get(i) ?? []),
      ...(group ? [group] : []),
    ]);
    this.total = sum(this.steps, (step) => step.cost_ms);
    // The clearest colours go to the backends that have most of the time.
    const { collage, python, ...versions } = report.environment.versions;
    this.backends = distinct([
      ...byBackend(this.groups).map(([backend]) => backend),
      ...Object.keys(baselines),
      ...[...this.supports.values()].flat(),
      ...Object.keys(report.reasons?.backends ?? versions),
    ]);
    this.coloured = distinct([...earlier, ...this.backends]);
  }

  // Whether this is the branch and the size that the page opens with.
  isOpening(whole) {
    return this.report === whole && this.point === whole.points?.[0];
  }

  // A race on the user's calls is at no one size and on no one branch, unless there is only one.
  raceAt(point) {
    const { points, speedup } = this.report,
      spread = speedup?.calls && (points || hasBranches(this.report));
    return point?.speedup ?? (point === points?.[0] && !spread ? speedup : null);
  }

  // The milliseconds of a call: those of the race against the engines, if there was one.
  timeAt(point) {
    const { points, latency_ms } = this.report;
    return this.raceAt(point)?.ms ?? (point === points?.[0] ? latency_ms.p50 : point.ms);
  }

  get reasons() {
    return (this.indexedReasons ??= new Reasons(this));
  }

  indexed(given) {
    const members = given.nodes.map((name) => this.nodes.get(name));
    const [main] = [...members].sort((a, b) => weight(a.op) - weight(b.op));
    // A long group is known by its pattern, if that is a word and not a list of its operators.
    const word = members.length > 3 && !/[_\d]/.test(given.pattern) && given.pattern;
    const title = word ? `${word}, ${counted(members.length, "node")}` : titleOf(members);
    const group = { ...given, members, main, title, brief: word || main.op };
    group.path = sharedPath(members);
    for (const node of members) node.group = group;
    return group;
  }

  paint(backend) {
    const index = this.coloured.indexOf(backend);
    return { "--colour": index < 0 ? "#8a93a3" : COLOURS[index % COLOURS.length] };
  }

  // A size is a number, or the text of a symbol.
  shape(name) {
    const { shape, dtype } = this.values.get(name);
    return shape ? (shape.length ? `[${shape.join(", ")}]` : "scalar") : dtype;
  }

  type(name) {
    const { shape, dtype } = this.values.get(name);
    return shape ? `${dtype} ${this.shape(name)}` : dtype;
  }

  // The vertices and edges to draw. A group that is in `open` appears as its nodes.
  picture(open) {
    const vertices = [],
      edges = new Map(),
      makers = new Map(),
      converted = new Map();
    const add = (vertex) => vertices[vertices.push({ ...vertex, index: vertices.length }) - 1];
    const read = (to, value, layout) => {
      const inside = to.step && makers.get(value)?.step === to.step;
      const from = (!inside && converted.get(`${layout} ${value}`)) || makers.get(value);
      if (!from) return; // a constant
      const key = `${from.index} ${to.index}`;
      if (!edges.has(key)) edges.set(key, { from, to, inside, values: new Set() });
      edges.get(key).values.add(value);
    };
    for (const value of this.report.graph.inputs) makers.set(value, add({ kind: "input", value }));
    for (const step of this.steps) {
      if (step.backend === CONVERSION) {
        const vertex = add({ kind: "conversion", step, value: step.value });
        read(vertex, step.value, step.from);
        converted.set(`${step.to} ${step.value}`, vertex);
        continue;
      }
      const layouts = new Map(step.inputs.map((value, i) => [value, step.layouts[i]]));
      for (const node of open.has(step) ? step.members : [undefined]) {
        const vertex = add({ kind: node ? "node" : "group", step, node });
        for (const value of (node ?? step).inputs) read(vertex, value, layouts.get(value));
        for (const value of (node ?? step).outputs) makers.set(value, vertex);
      }
    }
    for (const value of this.report.graph.outputs)
      read(add({ kind: "output", value }), value, "plain");
    return { vertices, edges: [...edges.values()] };
  }

  // The vertices that match. One that is named just so is first, and then those that end so.
  search(vertices, query) {
    const [exact, lower] = [query.trim(), query.trim().toLowerCase()];
    const rank = ({ kind, step, node, value }) => {
      const nodes = node ? [node] : (step?.members ?? []);
      const names = nodes.map((each) => each.name),
        values = kind === "input" ? [value] : nodes.flatMap((each) => each.outputs);
      return [
        names.includes(exact),
        kind === "output" && value === exact,
        values.includes(exact),
        names.some((name) => name.toLowerCase() === lower),
        names.some((name) => name.toLowerCase().endsWith(lower)),
        true,
      ].indexOf(true);
    };
    const ranks = new Map(vertices.filter(this.matcher(query)).map((v) => [v, rank(v)]));
    return [...ranks.keys()].sort((a, b) => ranks.get(a) - ranks.get(b));
  }

  // Every word must be found in a vertex. `backend:`, `op:`, `format:` and `#` ask for an exact match.
  matcher(query) {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    return ({ kind, step, node, value }) => {
      const nodes = node ? [node] : (step?.members ?? []);
      const exact = [
        `backend:${step?.backend.split(" ").pop()}`,
        `format:${step?.precision}`,
        `#${step?.id}`,
        ...nodes.map((n) => `op:${n.op}`),
      ];
      const texts =
        value === undefined ? nodes.flatMap((n) => [n.name, n.op, ...n.outputs]) : [value, kind];
      const text = [...texts, step?.backend, !node && step?.pattern]
        .filter(Boolean)
        .join("\n")
        .toLowerCase();
      return words.every(
        (word) => text.includes(word) || exact.some((tag) => tag.toLowerCase() === word),
      );
    };
  }
}

const operator = ({ op, attributes }) =>
  `${op} ${attributes?.kernel_shape?.replaceAll(",", "x") ?? ""}`.trim();

function titleOf(nodes) {
  const ops = nodes.map((node) => node.op),
    full = nodes.map(operator).join(" + ");
  if (ops.length <= 3) return full.length <= 22 ? full : ops.join(" + ");
  return [...grouped(ops, (op) => op)]
    .sort(([a], [b]) => weight(a) - weight(b))
    .map(([op, all]) => (all.length > 1 ? `${all.length} ${op}` : op))
    .join(", ");
}

// Exporters name a node after the modules that hold it: /encoder/layer.3/attention/MatMul.
// Some only number each operator, as in p2o.Conv.61.
function layersOf({ name, op }) {
  const parts = name.match(/[/.]*[^/.]+/g) ?? [];
  const numbered = /^\.\d+$/.test(parts.at(-1)) && parts.at(-2)?.replace(/^[/.]+/, "") === op;
  return parts.slice(0, numbered ? -2 : -1);
}

// Where a group is, in a model whose nodes all share `depth` layers.
function placeOf({ path, members, main }, depth) {
  if (path.length > depth) return path.join("");
  const scopes = distinct(members.map((node) => layersOf(node).join("")).filter(Boolean));
  return members.length > 3 && scopes.length > 1 ? `${scopes[0]} … ${scopes.at(-1)}` : main.name;
}

// The deepest layer that holds four fifths of the nodes, since fusion often takes in a stray.
function sharedPath(nodes) {
  let paths = nodes.map(layersOf);
  for (const shared = []; ; shared.push(paths[0][shared.length])) {
    const deeper = paths.filter((path) => path.length > shared.length);
    const layers = [...grouped(deeper, (path) => path[shared.length]).values()];
    paths = layers.find((own) => own.length >= 0.8 * nodes.length);
    if (!paths) return shared;
  }
}
