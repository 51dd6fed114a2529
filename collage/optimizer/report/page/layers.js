// The first half of a layered drawing: which row each vertex is in, and in which order.
// A cell is a vertex's place in its row, or a point that a long edge passes through.

const MOST_TRUNKS = 32,
  SHORT_SPAN = 12,
  SWEEPS = 8;

// Vertices come in a topological order. Gives the rows, and sets `cell` and `trunk` on each vertex.
function layered(vertices, edges) {
  for (const vertex of vertices) Object.assign(vertex, { ins: [], outs: [], trunk: [] });
  for (const edge of edges) (edge.from.outs.push(edge), edge.to.ins.push(edge));
  rank(vertices);
  const cell = (row, vertex) => ({ row, vertex, width: vertex?.width ?? 0, up: [], down: [] });
  const join = (upper, lower) => (upper.down.push(lower), lower.up.push(upper));
  for (const vertex of vertices) vertex.trunk.push((vertex.cell = cell(vertex.row, vertex)));
  // A vertex's long edges share one trunk. Where many run side by side, the longest get no route.
  const crowd = new Int32Array(vertices.length);
  const span = (edge) => edge.to.row - edge.from.row;
  for (const edge of [...edges].sort((a, b) => span(a) - span(b))) {
    const { trunk, row } = edge.from,
      passed = crowd.subarray(row + trunk.length, edge.to.row);
    edge.routed = span(edge) <= SHORT_SPAN || passed.every((count) => count < MOST_TRUNKS);
    if (!edge.routed) continue;
    while (trunk.length < span(edge)) {
      crowd[row + trunk.length]++;
      trunk.push(cell(row + trunk.length));
      join(trunk.at(-2), trunk.at(-1));
    }
    join(trunk[span(edge) - 1], edge.to.cell);
  }
  return untangled(depthFirst(vertices));
}

// As high as its inputs allow, and then lower wherever that makes the edges no longer in all.
function rank(vertices) {
  for (const vertex of vertices) vertex.row = greatest(vertex.ins, (edge) => edge.from.row + 1);
  for (const vertex of [...vertices].reverse()) {
    if (vertex.outs.length && vertex.ins.length <= 1) {
      vertex.row = vertex.outs.reduce((row, edge) => Math.min(row, edge.to.row - 1), Infinity);
    }
  }
}

function depthFirst(vertices) {
  const rows = Array.from({ length: greatest(vertices, (vertex) => vertex.row + 1) }, () => []);
  const stack = vertices.map((vertex) => vertex.cell).reverse();
  while (stack.length) {
    const cell = stack.pop();
    if (cell.order !== undefined) continue;
    cell.order = rows[cell.row].push(cell) - 1;
    for (let i = cell.down.length; i--;) stack.push(cell.down[i]);
  }
  return rows;
}

// Sweeps down and up, sorting each row by where its neighbours are. The fewest crossings win.
function untangled(rows) {
  const number = (row) => row.forEach((cell, i) => (cell.order = i));
  let best = rows.map((row) => [...row]),
    fewest = crossings(rows);
  for (let sweep = 0; sweep < SWEEPS && fewest; sweep++) {
    const side = sweep % 2 ? "down" : "up";
    for (const row of sweep % 2 ? [...rows].reverse() : rows) {
      const free = row.filter((cell) => cell[side].length);
      for (const cell of free)
        cell.centre = sum(cell[side], (other) => other.order) / cell[side].length;
      free.sort((a, b) => b.centre - a.centre || b.order - a.order);
      row.forEach((cell, i) => cell[side].length && (row[i] = free.pop()));
      number(row);
    }
    const count = crossings(rows);
    if (count < fewest) [best, fewest] = [rows.map((row) => [...row]), count];
  }
  best.forEach(number);
  return best;
}

// Counts inversions with a Fenwick tree.
function crossings(rows) {
  let count = 0;
  for (let r = 1; r < rows.length; r++) {
    const tree = new Int32Array(rows[r - 1].length + 1),
      slot = (cell) => tree.length - 1 - cell.order;
    for (const { up } of rows[r]) {
      for (const cell of up) for (let i = slot(cell) - 1; i > 0; i -= i & -i) count += tree[i];
      for (const cell of up) for (let i = slot(cell); i < tree.length; i += i & -i) tree[i]++;
    }
  }
  return count;
}
