// A module with ranges or branches: where it was measured, and which placement is shown.

const sizesOf = (point) =>
  Object.entries(point.sizes)
    .map(([name, size]) => `${name}=${size}`)
    .join(", ");
const at = (point) => (point ? ` at ${sizesOf(point)}` : "");
const byWork = (points = []) => [...points].sort((a, b) => a.work - b.work);

function choices(model, reports, actions) {
  const { report, point } = model,
    points = byWork(report.points);
  const set = (name, labels, chosen, choose) =>
    labels.length > 1 &&
    html(
      "div",
      { class: "choice", role: "group", "aria-label": name },
      html("span", { class: "note" }, name),
      labels.map((label, i) =>
        html(
          "button",
          { "aria-pressed": String(i === chosen), "data-key": `${name} ${i}`, onclick: () => choose(i) },
          label,
        ),
      ),
    );
  return [
    set(
      "Branch",
      reports.map((each) => each.when),
      reports.indexOf(report),
      (i) => actions.show(reports[i]),
    ),
    set(
      Object.keys(point?.sizes ?? {}).join(", "),
      points.map((each) => Object.values(each.sizes).join(", ")),
      points.indexOf(point),
      (i) => actions.show(report, points[i]),
    ),
  ];
}

function sizesAccount(model, actions) {
  const { report } = model,
    { ranges, points, placements } = report;
  const steps = new Map(Object.entries(report.steps ?? {}));
  const range = ([name, [low, high]]) => {
    const step = steps.get(name) ?? 1;
    const ends = high + step >= 2 ** 31 ? `${low} or more` : `${low} to ${high}`;
    return [name, step > 1 ? `${ends}, in steps of ${step}` : ends];
  };
  const row = (point) => {
    const race = model.raceAt(point);
    const settings = {
      class: `card point${point === model.point ? " chosen" : ""}`,
      onclick: () => actions.show(report, point),
    };
    return html(
      "button",
      settings,
      html(
        "span",
        { class: "head" },
        html("span", {}, sizesOf(point)),
        html("span", { class: "value" }, duration(model.timeAt(point))),
      ),
      race && standing(race, report),
      placements.length > 1 && html("span", { class: "note" }, `Placement ${point.placement}`),
    );
  };
  const found = Object.entries(report.graph.found ?? {});
  return [
    facts([
      ...Object.entries(ranges).map(range),
      ...found.map(([name, node]) => [name, `found on each call, by ${node}`]),
    ]),
    html("h4", {}, "A call at each size that was measured"),
    byWork(points).map(row),
    note(placements.length > 1 ? division(report) : "One placement serves all sizes."),
    note(`This placement's steps were timed${model.at}.`),
  ];
}

// Which calls each placement serves: as sizes if just one varies, or else by the formula.
function division({ ranges, steps, placements, work }) {
  const [[name, [low, high]], ...others] = Object.entries(ranges);
  const terms = work.split("+").map((term) => term.split("*"));
  const said = (of) =>
    `${placements.map(({ least_work }, i) => `Placement ${i} serves ${of(least_work)}`).join(". ")}.`;
  if (others.length || !terms.flat().every((factor) => factor === name || /^\d+$/.test(factor))) {
    const from = said((least) => `from ${least.toLocaleString("en")}`);
    return `Calls are divided by their amount of arithmetic, ${work}. ${from}`;
  }
  const workAt = (size) => sum(terms, (term) => term.reduce((p, f) => p * (f === name ? size : f), 1));
  const step = Object.values(steps ?? {})[0] ?? 1;
  return said((least) => {
    let [first, last] = [0, Math.floor((high - low) / step)];
    while (first < last) {
      const middle = Math.floor((first + last) / 2);
      if (workAt(low + middle * step) < least) first = middle + 1;
      else last = middle;
    }
    return `from ${name}=${low + first * step}`;
  });
}
