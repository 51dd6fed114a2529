// Joins the graph, the search box, the panels and the keyboard.

const whole = JSON.parse(byId("report").textContent),
  reports = [whole, ...(whole.branches ?? [])];
const view = new View(showSelection);
const search = byId("search");
let model, slices, matches, justTyped, layerRow, scrolled;

const actions = {
  show,
  select: (step, node) => (view.selectStep(step, node), view.frame.focus({ preventScroll: true })),
  selectLayer(steps, row) {
    layerRow = row;
    view.selectLayer(steps);
  },
  visit: (vertex) => view.select(vertex),
  close: () => view.select(null),
  preview(steps) {
    const otherwise = matches ?? (view.layer && view.chosen);
    view.mark(steps ? steps.flatMap((step) => view.byStep.get(step)) : otherwise);
  },
  search(query) {
    search.value = search.value === query ? "" : query;
    find();
  },
  toggle(group) {
    if (!(group?.members.length > 1)) return;
    if (!view.open.delete(group)) view.open.add(group);
    redraw();
  },
  advance(by) {
    const { steps } = model,
      place = steps.indexOf(view.selected?.step);
    if (steps.length)
      view.selectStep(steps.at(place < 0 ? Math.min(by, 0) : (place + by) % steps.length));
  },
};

// Draws the whole page for one size of one branch.
function show(report, point) {
  const key = document.activeElement.dataset.key;
  model = new Model(report, point, model?.coloured);
  view.load(model);
  slices = drawStrip(model, actions);
  drawHeader(model, whole);
  drawLegend(model, actions);
  refill(byId("choices"), choices(model, reports, actions));
  refill(byId("overview"), overview(model, reports, actions));
  redraw();
  showSelection(null);
  const buttons = [...byId("choices").querySelectorAll("button")];
  buttons.find((button) => button.dataset.key === key)?.focus({ preventScroll: true });
}

// On a narrow screen the details cover the lower half, so the graph is brought to the upper.
function makeRoom(opening) {
  const panel = byId("details");
  if (getComputedStyle(panel).position !== "fixed") return;
  if (opening && panel.hidden) scrolled = scrollY;
  if (opening) scrollTo(0, scrollY + byId("stage").getBoundingClientRect().top);
  else if (!panel.hidden) scrollTo(0, scrolled ?? 0);
}

function showSelection(vertex) {
  const panel = byId("details"),
    focused = panel.contains(document.activeElement) && document.activeElement;
  actions.preview(null);
  const named = vertex?.step?.members.find((node) => node.name === search.value.trim());
  refill(
    panel,
    vertex && details(model, actions, vertex, vertex.node ?? named, view.open.has(vertex.step)),
  );
  makeRoom(Boolean(vertex));
  [panel.hidden, byId("overview").hidden, panel.scrollTop] = [!vertex, Boolean(vertex), 0];
  // The button that was pressed has been made anew, or is gone.
  const again =
    focused &&
    [...panel.querySelectorAll("nav button")].find((b) => b.dataset.key === focused.dataset.key);
  if (focused) (again ?? view.frame).focus({ preventScroll: true });
  for (const slice of byId("strip").querySelectorAll(".selected")) slice.classList.remove("selected");
  for (const { step } of view.chosen) slices.get(step)?.classList.add("selected");
  byId("overview").querySelector("[aria-current]")?.removeAttribute("aria-current");
  if (view.layer) layerRow.setAttribute("aria-current", "true");
  refill(byId("spoken"), vertex && spoken(vertex));
  countMatches();
}

function redraw() {
  matches = null;
  view.draw();
  byId("groups").setAttribute("aria-pressed", view.open.size === 0);
  byId("nodes").setAttribute(
    "aria-pressed",
    view.open.size > 0 && view.open.size === model.groups.length,
  );
  find();
}

function find() {
  matches = search.value.trim() ? model.search(view.vertices, search.value) : null;
  actions.preview(null);
  countMatches();
}

function countMatches() {
  const place = matches?.indexOf(view.selected) ?? -1,
    text = search.value.trim();
  const has = (report) => report.graph.nodes.some((node) => node.name.includes(text));
  const elsewhere = matches?.length === 0 && reports.find(has);
  const count = matches && (place < 0 ? `${matches.length} found` : `${place + 1} of ${matches.length}`);
  refill(byId("found"), elsewhere ? `Only in the branch for ${elsewhere.when}` : count);
}

// Typing selects the first match, and the Enter that ends the typing stays there.
function nextMatch(by) {
  if (!matches?.length) return;
  const place = matches.indexOf(view.selected),
    step = justTyped && by > 0 ? 0 : by;
  justTyped = false;
  view.select(matches.at(place < 0 ? Math.min(by, 0) : (place + step) % matches.length));
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const arrow = (direction, dx, dy) => () =>
    event.shiftKey ? view.camera.pan(80 * dx, 80 * dy) : view.walk(direction);
  const inSearch = {
    Enter: () => nextMatch(event.shiftKey ? -1 : 1),
    Escape: () => (actions.search(""), view.frame.focus()),
    ArrowDown: () => view.frame.focus(),
  };
  const inGraph = { Enter: () => actions.toggle(view.selected?.step) };
  const anywhere = {
    ArrowUp: arrow("up", 0, 1),
    ArrowDown: arrow("down", 0, -1),
    ArrowLeft: arrow("left", 1, 0),
    ArrowRight: arrow("right", -1, 0),
    "/": () => (search.focus(), search.select()),
    "+": () => view.zoom(1.4),
    "=": () => view.zoom(1.4),
    "-": () => view.zoom(1 / 1.4),
    0: () => view.camera.fit(),
    n: () => actions.advance(1),
    p: () => actions.advance(-1),
    Escape: () => (view.chosen.length ? actions.close() : actions.search("")),
  };
  const onGraph = event.target === view.frame || event.target === document.body;
  const keys = event.target === search ? inSearch : { ...anywhere, ...(onGraph && inGraph) };
  const action = keys[event.key.length > 1 ? event.key : event.key.toLowerCase()];
  if (action) (event.preventDefault(), action());
}

function openOnly(groups) {
  view.open = new Set(groups);
  redraw();
}

const clicks = {
  groups: () => openOnly([]),
  nodes: () => openOnly(model.groups),
  in: () => view.zoom(1.4),
  out: () => view.zoom(1 / 1.4),
  fit: () => view.camera.fit(),
};
for (const [id, click] of Object.entries(clicks)) byId(id).addEventListener("click", click);
view.frame.addEventListener("dblclick", (event) => actions.toggle(view.vertexAt(event)?.step));
search.addEventListener("input", () => {
  find();
  justTyped = true;
  view.select(matches?.[0] ?? null);
});
document.addEventListener("keydown", onKey);

show(whole);

// A notebook may draw the page before it has a size, and the columns were chosen for that size.
let drawnFor = view.camera.size;
new ResizeObserver(() => {
  const size = view.camera.size,
    change = size.width / size.height / (drawnFor.width / drawnFor.height);
  if (!view.camera.fitted) return view.camera.keepInSight();
  if (Math.abs(Math.log(change)) > 0.3 || size.width > 2 * drawnFor.width)
    ((drawnFor = size), redraw());
  view.camera.fit();
}).observe(view.frame);
