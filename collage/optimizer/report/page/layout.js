// Models are far taller than a screen, so the rows are set in columns, like a newspaper's.

const ROW_GAP = 24,
  GUTTER = 22,
  LANE = 9,
  CORNER = 10;

// Gives each vertex its centre `x` and top `y`, and each edge its `path`. Returns the bounds.
function layOut(vertices, edges, screen) {
  const rows = layered(vertices, edges).map((cells) => ({ cells }));
  align(rows.map((row) => row.cells));
  let y = 0;
  for (const row of rows) {
    row.leaving = row.cells.filter((cell) => cell.down.length).reverse();
    row.height = greatest(row.cells, (cell) => cell.vertex?.height ?? 0);
    row.gap =
      ROW_GAP +
      Math.min(50, greatest(row.leaving, (c) => greatest(c.down, (d) => Math.abs(d.x - c.x))) / 14);
    row.left = row.cells.reduce((x, cell) => Math.min(x, cell.x - cell.width / 2), Infinity);
    row.right = row.cells.reduce((x, cell) => Math.max(x, cell.x + cell.width / 2), -Infinity);
    row.y = y;
    y += row.height + row.gap;
  }
  const { columns, width, height, top } = bestColumns(rows, y, screen);
  for (const column of columns) {
    const start = column.rows[0].y;
    for (const row of column.rows) {
      Object.assign(row, { column, y: row.y - start });
      for (const cell of row.cells) cell.x += column.x - column.left;
    }
  }
  for (const vertex of vertices) {
    const row = rows[vertex.row];
    Object.assign(vertex, { x: vertex.cell.x, y: row.y + (row.height - vertex.height) / 2 });
  }
  route(vertices, rows);
  return { x: 0, y: -top, width, height };
}

function bestColumns(rows, height, screen) {
  let best = { columns: [], width: 1, height: 1, top: 0, scale: 0 };
  for (let count = 1; count <= Math.min(80, Math.ceil(rows.length / 5)); count++) {
    const tried = measured(cut(rows, height, count));
    tried.scale = Math.min(READABLE, screen.width / tried.width, screen.height / tried.height);
    if (tried.scale > best.scale * 1.04) best = tried;
  }
  return best;
}

// About equal runs of rows, which end where few edges cross.
function cut(rows, height, count) {
  const runs = [];
  let start = 0;
  for (let left = count; left > 1 && start < rows.length - 1; left--) {
    const share = (height - rows[start].y) / left;
    let end,
      least = Infinity;
    for (let i = start + 1; i < rows.length; i++) {
      const off = (rows[i].y - rows[start].y) / share - 1,
        cost = rows[i - 1].leaving.length + 60 * off ** 2;
      if (cost < least) [end, least] = [i, cost];
      if (off > 0.5) break;
    }
    runs.push(rows.slice(start, end));
    start = end;
  }
  return [...runs, rows.slice(start)];
}

function measured(runs) {
  let x = 0,
    height = 0,
    top = 0;
  const columns = runs.map((rows) => {
    const last = rows.at(-1),
      lanes = last.leaving.length * LANE;
    const left = rows.reduce((x, row) => Math.min(x, row.left), Infinity);
    const column = { rows, left, x, right: x + greatest(rows, (row) => row.right - left) };
    x = column.right + 2 * GUTTER + lanes;
    top = Math.max(top, lanes && lanes + ROW_GAP);
    height = Math.max(height, last.y + last.height - rows[0].y + (lanes && lanes + ROW_GAP));
    return column;
  });
  return { columns, width: Math.max(1, columns.at(-1).right), height: height + top, top };
}

function route(vertices, rows) {
  const at = (number) => number.toFixed(1);
  // From a cell to `x` in the next row: a curve, or up through the gutter to the next column.
  const hop = (cell, x) => {
    const row = rows[cell.row],
      next = rows[cell.row + 1],
      from = at(cell.x),
      to = at(x);
    const y = row.y + row.height,
      middle = at((y + next.y) / 2);
    if (row.column === next.column) {
      return from === to ? "" : `V${at(y)}C${from} ${middle} ${to} ${middle} ${to} ${at(next.y)}`;
    }
    const lane = row.leaving.indexOf(cell) * LANE,
      side = row.column.right + GUTTER + lane,
      r = CORNER;
    const low = y + ROW_GAP + lane,
      high = -ROW_GAP - (row.leaving.length - 1) * LANE + lane;
    return (
      `V${at(low - r)}q0 ${r} ${r} ${r}H${at(side - r)}q${r} 0 ${r} ${-r}` +
      `V${at(high + r)}q0 ${-r} ${r} ${-r}H${at(x - r)}q${r} 0 ${r} ${r}`
    );
  };
  for (const vertex of vertices) {
    let path = `M${at(vertex.x)} ${at(vertex.y + vertex.height)}`;
    vertex.trunk.forEach(
      (cell, i) => (cell.path = path += i ? hop(vertex.trunk[i - 1], cell.x) : ""),
    );
  }
  for (const vertex of vertices) {
    const last = (edge) => edge.from.trunk[edge.routed ? vertex.row - edge.from.row - 1 : 0];
    const ins = [...vertex.ins].sort((a, b) => last(a).x - last(b).x);
    const pitch = Math.min(22, (vertex.width - 30) / ins.length);
    const straight = ins.findIndex((edge) => Math.abs(last(edge).x - vertex.x) < 1);
    const centre = straight >= 0 && ins.length < 4 ? straight : (ins.length - 1) / 2;
    ins.forEach((edge, i) => {
      const x = vertex.x + (i - centre) * pitch,
        from = last(edge);
      const way = edge.routed ? hop(from, x) : `L${at(x)} ${at(vertex.y - 12)}`;
      edge.path = `${from.path}${way}V${at(vertex.y - 1)}m-3.5 -5l3.5 5l3.5 -5`;
    });
  }
}
