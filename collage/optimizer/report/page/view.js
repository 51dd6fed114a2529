// The graph on screen: what is open, selected and marked.

const SIZES = {
  group: [168, 56],
  node: [144, 40],
  conversion: [168, 22],
  input: [144, 36],
  output: [144, 36],
};

class View {
  constructor(onSelect) {
    Object.assign(this, { onSelect, frame: byId("graph"), scene: svg("g") });
    this.frame.append(this.scene);
    this.camera = new Camera(this.frame, this.scene, () => {
      for (const vertex of this.camera.legible()) if (!vertex.labelled) this.label(vertex);
    });
    this.ruler = html("canvas").getContext("2d");
    this.family = getComputedStyle(document.body).fontFamily;
    this.widths = new Map();
    this.frame.addEventListener("click", (event) => {
      if (!this.camera.dragged) this.select(this.vertexAt(event), false);
    });
  }

  // Either one vertex is `selected`, or the groups of a `layer` are, or nothing is.
  load(model) {
    Object.assign(this, { model, selected: null, layer: null });
    this.dearest = greatest(model.steps, (step) => step.cost_ms) || 1;
    // An engine's region can be most of the model, which one box would hide.
    this.open = new Set(
      model.groups.filter(({ members }) => members.length > Math.max(1, model.nodes.size / 2)),
    );
  }

  get chosen() {
    if (this.selected) return [this.selected];
    return (this.layer ?? []).flatMap((step) => this.byStep.get(step));
  }

  zoom(factor) {
    this.camera.zoomOn(this.chosen, factor);
  }

  vertexAt(event) {
    return this.vertices[event.target.closest(".vertex")?.dataset.index] ?? null;
  }

  draw() {
    const { vertices, edges } = this.model.picture(this.open),
      kept = this.selected;
    for (const vertex of vertices) [vertex.width, vertex.height] = SIZES[vertex.kind];
    this.camera.bounds = layOut(vertices, edges, this.camera.size);
    this.camera.vertices = vertices;
    Object.assign(this, {
      vertices,
      byStep: grouped(vertices, (vertex) => vertex.step),
      lit: svg("g", { class: "lit" }),
    });
    const routed = edges.filter((edge) => edge.routed),
      fused = routed.filter((edge) => edge.inside);
    const bands = [...grouped(fused, (edge) => edge.to.step.backend)].map(([backend, all]) =>
      svg(
        "g",
        { class: "bands", style: this.model.paint(backend) },
        all.map((edge) => svg("path", { d: edge.path.split("m")[0] })),
      ),
    );
    const lines = routed.map((edge) => this.line(edge));
    refill(
      this.scene,
      bands,
      svg("g", { class: "edges" }, lines),
      this.lit,
      vertices.map((vertex) => this.box(vertex)),
    );
    this.selected = null;
    if (this.layer) return this.selectLayer(this.layer);
    if (!kept) return this.camera.fit();
    const same = kept.step
      ? this.byStep.get(kept.step)
      : vertices.filter((v) => v.kind === kept.kind && v.value === kept.value);
    this.select(same.find((vertex) => vertex.node === kept.node) ?? same[0], false);
    this.camera.centre(
      this.selected.x,
      this.selected.y,
      Math.max(this.camera.scale, this.camera.widest),
    );
  }

  line(edge) {
    const values = [...edge.values].map((value) => `${value}: ${this.model.type(value)}`);
    return svg(
      "path",
      { d: edge.path, class: edge.routed ? undefined : "direct" },
      svg("title", {}, values.join("\n")),
    );
  }

  box(vertex) {
    const { kind, step, value, width, height } = vertex;
    const settings = {
      class: `vertex ${kind}`,
      "data-index": vertex.index,
      transform: `translate(${vertex.x - width / 2} ${vertex.y})`,
      style: this.model.paint(step?.backend),
    };
    const outline = svg("rect", { class: "box", width, height, rx: value === undefined ? 6 : 11 });
    return (vertex.element = svg("g", settings, svg("title", {}, spoken(vertex)), outline));
  }

  // Text is most of a drawing's cost, so a box gets its own when it first comes into view.
  label(vertex) {
    const { kind, step, node, value, width, height } = vertex,
      { model } = this,
      room = width - 18;
    const text = (role, y, words, font, limit = room, fromEnd = false) =>
      svg("text", { class: role, x: 9, y }, this.clipped(words, font, limit, fromEnd));
    const title = (words) => text("title", kind === "group" ? 17 : 16, words, "600 13px");
    let parts;
    if (kind === "group") {
      const cost = duration(step.cost_ms);
      const where = [narrowFormat(step), step.backend].filter(Boolean).join(" · ");
      parts = [
        title(step.title),
        text("small", 31, step.place, "11px", room, true),
        text("small", 45, where, "11px", room - 54),
        svg("text", { class: "small cost", x: width - 9, y: 45 }, cost),
        svg("rect", {
          class: "heat",
          x: 4,
          y: height - 6,
          height: 4,
          rx: 2,
          width: ((width - 8) * step.cost_ms) / this.dearest,
        }),
      ];
    } else if (kind === "conversion") {
      parts = [text("small", 15, step.title, "11px")];
    } else {
      const shown = node ? node.outputs[0] : value;
      parts = [
        title(node ? operator(node) : value),
        shown !== undefined && text("small", 30, model.shape(shown), "11px"),
      ];
    }
    if (kind !== "conversion") {
      const brief = this.clipped(node?.op ?? value ?? step.brief, "600 25px", width - 10);
      parts.push(svg("text", { class: "brief", x: width / 2, y: height / 2 + 8 }, brief));
    }
    filled(vertex.element, {}, parts);
    vertex.labelled = true;
  }

  clipped(text, font, limit, fromEnd = false) {
    const width = (letter) => {
      if (!this.widths.has(font + letter)) {
        this.ruler.font = `${font} ${this.family}`;
        this.widths.set(font + letter, this.ruler.measureText(letter).width);
      }
      return this.widths.get(font + letter);
    };
    const letters = [...(fromEnd ? text.slice(-100) : text.slice(0, 100))];
    let taken = sum(letters, width);
    if (taken <= limit) return text;
    while (taken + width("…") > limit) taken -= width(fromEnd ? letters.shift() : letters.pop());
    return fromEnd ? `…${letters.join("")}` : `${letters.join("")}…`;
  }

  select(vertex, reveal = true) {
    this.outline(vertex, null);
    if (vertex && reveal) this.camera.reveal(vertex);
    this.onSelect(vertex);
  }

  selectLayer(steps) {
    this.outline(null, steps);
    this.camera.frameAll(this.chosen);
    this.onSelect(null);
  }

  outline(vertex, layer) {
    for (const element of this.scene.querySelectorAll(".selected, .kin"))
      element.classList.remove("selected", "kin");
    Object.assign(this, { selected: vertex, layer });
    refill(this.lit, vertex && [...vertex.ins, ...vertex.outs].map((edge) => this.line(edge)));
    for (const other of vertex?.node ? this.byStep.get(vertex.step) : [])
      other.element.classList.add("kin");
    for (const { element } of this.chosen) element.classList.add("selected");
  }

  selectStep(step, node) {
    const vertices = this.byStep.get(step);
    this.select(vertices.find((vertex) => vertex.node === node) ?? vertices[0]);
  }

  // Fades all but these vertices. Null fades none.
  mark(vertices) {
    this.scene.classList.toggle("marking", vertices !== null);
    for (const element of this.scene.querySelectorAll(".marked"))
      element.classList.remove("marked");
    for (const vertex of vertices ?? []) vertex.element.classList.add("marked");
  }

  // Up and down follow the nearest edge. Left and right stay in the row.
  walk(direction) {
    const from = this.selected;
    if (!from) return this.select(this.chosen[0] ?? this.vertices[0] ?? null);
    const beside = (sign) =>
      this.vertices.filter((vertex) => vertex.row === from.row && sign * (vertex.x - from.x) > 0);
    const choices = {
      up: () => from.ins.map((edge) => edge.from),
      down: () => from.outs.map((edge) => edge.to),
      left: () => beside(-1),
      right: () => beside(1),
    }[direction]();
    const far = (vertex) => 1e6 * Math.abs(vertex.row - from.row) + Math.abs(vertex.x - from.x);
    if (choices.length) this.select(choices.reduce((a, b) => (far(b) < far(a) ? b : a)));
  }
}

function spoken({ kind, step, node, value }) {
  if (!step) return `The ${kind} ${value}`;
  if (kind === "conversion")
    return `Layout conversion of ${value}, ${step.title}, ${duration(step.cost_ms)}`;
  const group = `${step.backend}, ${duration(step.cost_ms)}`;
  return node
    ? `${node.name}: ${node.op}, in group ${step.id}, ${group}`
    : `Group ${step.id}: ${step.title}, ${group}`;
}
