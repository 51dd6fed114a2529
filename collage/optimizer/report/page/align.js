// Gives each cell its `x`, after Brandes and Köpf: line cells up with a median neighbour, pack the
// resulting blocks, do that from each of the four corners, and take the middle of the answers.

const separation = (a, b) =>
  (a.width + b.width) / 2 + (a.vertex && b.vertex ? 18 : a.vertex || b.vertex ? 14 : 8);

function align(rows) {
  const cells = rows.flat();
  if (!cells.length) return;
  cells.forEach((cell, id) => (cell.id = id));
  const tries = [];
  for (const side of ["up", "down"]) {
    for (const sign of [1, -1]) {
      const seen = (side === "up" ? rows : [...rows].reverse()).map((row) =>
        sign > 0 ? row : [...row].reverse(),
      );
      const xs = packed(seen, blocks(seen, side, sign, cells.length)).map((x) => sign * x);
      tries.push({
        xs,
        sign,
        low: xs.reduce((a, b) => Math.min(a, b)),
        high: xs.reduce((a, b) => Math.max(a, b)),
      });
    }
  }
  const narrowest = tries.reduce((a, b) => (b.high - b.low < a.high - a.low ? b : a));
  for (const cell of cells) {
    const xs = tries.map(
      ({ xs, sign, low, high }) =>
        xs[cell.id] + (sign > 0 ? narrowest.low - low : narrowest.high - high),
    );
    xs.sort((a, b) => a - b);
    cell.x = (xs[1] + xs[2]) / 2;
  }
}

// The first cell of each cell's block. A trunk stays straight: nothing lines up across it.
function blocks(rows, side, sign, count) {
  const roots = Int32Array.from({ length: count }, (_, id) => id);
  const place = (cell) => sign * cell.order,
    back = side === "up" ? "down" : "up";
  // A box lines up with a box where it can, so that a skip goes round a straight path.
  const free = (cell, towards, other) =>
    !cell.vertex || other.vertex || !cell[towards].some((it) => it.vertex);
  for (const row of rows) {
    const trunks = row.map((cell) => !cell.vertex && cell[side].find((other) => !other.vertex));
    const limits = [];
    for (let i = row.length - 1, limit = Infinity; i >= 0; i--) {
      limits[i] = limit;
      if (trunks[i]) limit = place(trunks[i]);
    }
    let reached = -Infinity;
    row.forEach((cell, i) => {
      const others = cell[side].filter(
        (other) => free(cell, side, other) && free(other, back, cell),
      );
      others.sort((a, b) => place(a) - place(b));
      const medians = trunks[i]
        ? [trunks[i]]
        : [others[(others.length - 1) >> 1], others[others.length >> 1]];
      const other = medians.find(
        (it) => it && place(it) > reached && (trunks[i] || place(it) < limits[i]),
      );
      if (other) [roots[cell.id], reached] = [roots[other.id], place(other)];
    });
  }
  return roots;
}

// Each block as far left as it can go, and then right again up to its nearest neighbour.
function packed(rows, roots) {
  const after = Array.from(roots, () => []),
    waiting = new Int32Array(roots.length),
    xs = new Float64Array(roots.length);
  for (const row of rows) {
    for (let i = 1; i < row.length; i++) {
      after[roots[row[i - 1].id]].push([roots[row[i].id], separation(row[i - 1], row[i])]);
      waiting[roots[row[i].id]]++;
    }
  }
  const ready = [...roots.keys()].filter((id) => roots[id] === id && !waiting[id]);
  for (const id of ready) {
    for (const [next, gap] of after[id]) {
      xs[next] = Math.max(xs[next], xs[id] + gap);
      if (!--waiting[next]) ready.push(next);
    }
  }
  for (const id of ready.reverse()) {
    if (after[id].length)
      xs[id] = after[id].reduce((x, [next, gap]) => Math.min(x, xs[next] - gap), Infinity);
  }
  return Array.from(roots, (root) => xs[root]);
}
