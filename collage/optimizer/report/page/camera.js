// Pan and zoom, by mouse, touch or call.

const MARGIN = 18,
  CLOSEST = 3,
  READABLE = 1,
  IN_SIGHT = 70, // pixels from the frame's edge, within which a box hardly counts as seen
  SMALL_PRINT = 0.42,
  NO_PRINT = 0.24;

class Camera {
  constructor(frame, scene, onMove) {
    Object.assign(this, {
      frame,
      scene,
      onMove,
      x: 0,
      y: 0,
      scale: 1,
      fitted: true,
      dragged: false,
    });
    this.pointers = new Map();
    frame.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    frame.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      this.pointers.set(event.pointerId, this.point(event));
      this.dragged = this.pointers.size > 1;
    });
    frame.addEventListener("pointermove", (event) => this.drag(event));
    for (const type of ["pointerup", "pointercancel", "pointerleave"]) {
      frame.addEventListener(type, (event) => {
        if (this.pointers.delete(event.pointerId) && this.dragged) this.keepInSight();
      });
    }
  }

  get size() {
    const { width, height } = this.frame.getBoundingClientRect();
    return { width: Math.max(width, 4 * MARGIN), height: Math.max(height, 4 * MARGIN) };
  }

  get widest() {
    const { width, height } = this.size;
    return Math.min(
      1.1,
      (width - 2 * MARGIN) / this.bounds.width,
      (height - 2 * MARGIN) / this.bounds.height,
    );
  }

  fit() {
    const { x, y, width, height } = this.bounds;
    this.centre(x + width / 2, y + height / 2, this.widest);
    this.fitted = true;
  }

  // Brings a vertex into view, at a size that can be read.
  reveal({ x, y, width, height }) {
    const [left, top] = [this.x + (x - width / 2) * this.scale, this.y + y * this.scale],
      size = this.size;
    const inside =
      left > 0 &&
      top > 0 &&
      left + width * this.scale < size.width &&
      top + height * this.scale < size.height;
    if (!inside || this.scale < READABLE)
      this.centre(x, y + height / 2, Math.max(this.scale, READABLE));
  }

  // Brings all these vertices into view, as large as they fit.
  frameAll(vertices) {
    const { x, y, width, height } = around(vertices),
      size = this.size;
    const fits = Math.min((size.width - 2 * MARGIN) / width, (size.height - 2 * MARGIN) / height);
    this.centre(x + width / 2, y + height / 2, Math.min(READABLE, fits));
  }

  // Moves back by the least that shows a box. A drag may cross empty space until it is let go.
  keepInSight() {
    const { width, height } = this.size,
      { x, y, width: wide, height: tall } = this.bounds;
    const shift = (start, length, room) => {
      const edge = Math.min(IN_SIGHT, room / 4);
      return Math.max(0, edge - start - length) + Math.min(0, room - edge - start);
    };
    const boxes = this.pointers.size
      ? [{ x: x + wide / 2, y, width: wide, height: tall }]
      : this.vertices;
    let [dx, dy] = [Infinity, 0];
    for (const box of boxes) {
      const left = this.x + (box.x - box.width / 2) * this.scale;
      const across = shift(left, box.width * this.scale, width);
      const down = shift(this.y + box.y * this.scale, box.height * this.scale, height);
      if (Math.hypot(across, down) < Math.hypot(dx, dy)) [dx, dy] = [across, down];
    }
    if (dx < Infinity && (dx || dy)) this.move(this.x + dx, this.y + dy, this.scale);
  }

  centre(x, y, scale) {
    const { width, height } = this.size;
    this.move(width / 2 - x * scale, height / 2 - y * scale, scale);
  }

  pan(dx, dy) {
    this.move(this.x + dx, this.y + dy, this.scale);
    this.keepInSight();
  }

  // Zooms with these vertices in the middle, or with what is there now if there are none.
  zoomOn(vertices, factor) {
    if (vertices.length) {
      const { x, y, width, height } = around(vertices);
      const far = (v) => Math.hypot(v.x - x - width / 2, v.y - y - height / 2);
      const middle = vertices.reduce((a, b) => (far(b) < far(a) ? b : a));
      this.centre(middle.x, middle.y + middle.height / 2, this.scale);
    }
    this.zoom(factor);
  }

  zoom(factor, { x, y } = { x: this.size.width / 2, y: this.size.height / 2 }) {
    const scale = Math.min(CLOSEST, Math.max(this.widest / 2, this.scale * factor)),
      by = scale / this.scale;
    this.move(x - (x - this.x) * by, y - (y - this.y) * by, scale);
    this.keepInSight();
  }

  move(x, y, scale) {
    Object.assign(this, { x, y, scale, fitted: false });
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    const distance = scale < NO_PRINT ? "far" : scale < SMALL_PRINT ? "middle" : "near";
    if (this.frame.dataset.distance !== distance) this.frame.dataset.distance = distance;
    this.onMove();
  }

  // Those of the vertices that are on screen, if their text is large enough to show.
  legible() {
    if (this.scale < NO_PRINT) return [];
    const [left, top] = [-this.x / this.scale, -this.y / this.scale];
    const [right, bottom] = [left + innerWidth / this.scale, top + innerHeight / this.scale];
    return this.vertices.filter(
      ({ x, y, width, height }) =>
        x + width > left && x - width < right && y + height > top && y < bottom,
    );
  }

  point(event) {
    const { left, top } = this.frame.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  }

  wheel(event) {
    // In a notebook, the wheel scrolls past the graph until that has been clicked.
    if (window.parent !== window && !document.hasFocus() && !event.ctrlKey) return;
    event.preventDefault();
    const unit = event.deltaMode ? 30 : 1;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) return this.pan(-event.deltaX * unit, 0);
    const amount = Math.max(-150, Math.min(150, event.deltaY * unit * (event.ctrlKey ? 4 : 1)));
    this.zoom(Math.exp(-amount / 400), this.point(event));
  }

  drag(event) {
    const before = this.pointers.get(event.pointerId);
    if (!before) return;
    const now = this.point(event),
      apart = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
    if (!this.dragged && apart(now, before) < 4) return;
    this.dragged = true;
    this.frame.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, now);
    const other = [...this.pointers.values()].find((point) => point !== now);
    if (other) this.zoom(apart(now, other) / (apart(before, other) || 1), other);
    else this.pan(now.x - before.x, now.y - before.y);
  }
}

function around(vertices) {
  const most = (of) => vertices.reduce((found, vertex) => Math.max(found, of(vertex)), -Infinity);
  const [x, y] = [-most((v) => v.width / 2 - v.x), -most((v) => -v.y)];
  return {
    x,
    y,
    width: most((v) => v.x + v.width / 2) - x,
    height: most((v) => v.y + v.height) - y,
  };
}
