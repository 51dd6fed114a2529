// Time by layer: the groups under the layers that their nodes' names give.

const MOST_LOOSE = 12; // groups in one layer, beyond which they are gathered by size

// From `depth` parts of their paths on.
function layerTree(model, actions, groups, depth) {
  const branches = [...grouped(groups, (group) => group.path[depth] ?? group).values()];
  if (branches.length === 1 && groups.length > 1)
    return layerTree(model, actions, groups, depth + 1);
  const loose = groups.filter((group) => group.path.length <= depth);
  const sizes = grouped(loose, (group) => sizeOfResult(model, group));
  const bySize = loose.length > MOST_LOOSE && sizes.size > 1;
  const rows = bySize
    ? [...branches.filter(([first]) => first.path.length > depth), ...sizes.values()]
    : branches;
  const longest = greatest(rows, costOf);
  const row = (own) => {
    if (own.length === 1) return leaf(model, actions, own[0], longest);
    const { path } = own[0];
    if (path.length <= depth) {
      const dearest = greatest(own, (group) => group.cost_ms);
      return branch(model, actions, own, sizeOfResult(model, own[0]), longest, () =>
        abridged(own, 16, (group) => leaf(model, actions, group, dearest)),
      );
    }
    let end = depth + 1;
    while (end < path.length && own.every((group) => group.path[end] === path[end])) end++;
    // A part that goes on as "layer.3" belongs with its number, not with the layer above.
    if (end > depth + 1 && own.some((group) => group.path[end]?.startsWith("."))) end--;
    const below = () => layerTree(model, actions, own, end);
    // A branch with nearly all of the time says nothing until it is open.
    const open = !depth && costOf(own) > 0.8 * model.total;
    return branch(model, actions, own, path.slice(0, end).join(""), longest, below, open);
  };
  const list = abridged(rows.sort((a, b) => a[0].id - b[0].id), 16, row);
  if (bySize) list.prepend(note("These names give no layers, so groups go by their results' sizes."));
  return list;
}

// In a convolutional network, the groups of one stage have images of one size.
function sizeOfResult(model, { main }) {
  const name = main.outputs[0],
    shape = model.values.get(name)?.shape;
  if (!shape) return "of no known size";
  return shape.length > 3 ? `[…, ${shape.slice(2).join(", ")}]` : model.shape(name);
}

// It is cut short at its start, since names differ at their ends.
const layerLabel = (text) => html("bdi", {}, text.replace(/^[/.]+/, ""));

function leaf(model, actions, group, longest) {
  const { main, id, title } = group;
  const settings = {
    class: "row leaf",
    title: main.name,
    onclick: () => actions.select(group),
    ...marking(actions, [group]),
  };
  return html(
    "button",
    settings,
    costCells(model, layerLabel(main.name), [group], longest),
    html("span", { class: "note about" }, `#${id} ${title}`),
  );
}

// What is `below` it is made when it is first opened.
function branch(model, actions, groups, name, longest, below, open = false) {
  const settings = {
    class: "row",
    title: name,
    onclick: () => actions.selectLayer(groups, summary),
    ...marking(actions, groups),
  };
  const summary = html("summary", settings, costCells(model, layerLabel(name), groups, longest));
  const element = html("details", { open }, summary);
  const grow = () => element.open && element.children.length < 2 && element.append(below());
  element.addEventListener("toggle", grow);
  grow();
  return element;
}
