// A module with ranges or branches: where it was measured, and which placement is shown.

const sizesOf = (point) =>
  Object.entries(point.sizes)
    .map(([name, size]) => `${name}=${size}`)
    .join(", ");

function choices(model, reports, actions) {
  const { report, placement } = model;
  const set = (name, labels, chosen, choose) =>
    labels.length > 1 &&
    html(
      "div",
      { class: "choice", role: "group", "aria-label": name },
      html("span", { class: "note" }, name),
      labels.map((label, i) =>
        html(
          "button",
          { "aria-pressed": String(i === chosen), "data-key": name + i, onclick: () => choose(i) },
          label,
        ),
      ),
    );
  const priced = (i) => sizesOf(report.points.find((point) => point.placement === i));
  return [
    set(
      "Branch",
      reports.map((each) => each.when),
      reports.indexOf(report),
      (i) => actions.show(reports[i]),
    ),
    set(
      "Placement",
      (report.placements ?? []).map((_, i) => `${i}: at ${priced(i)}`),
      placement,
      (i) => actions.show(report, i),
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
    const { speedup, placement } = point;
    const settings = {
      class: `card point${point === model.point ? " chosen" : ""}`,
      onclick: () => actions.show(report, placement),
    };
    const about = [
      `Placement ${placement}`,
      speedup && `${times(speedup.median)} the speed of ${called(speedup.over)}`,
    ];
    return html(
      "button",
      settings,
      html(
        "span",
        { class: "head" },
        html("span", {}, sizesOf(point)),
        html("span", { class: "value" }, duration(model.timeAt(point))),
      ),
      html("span", { class: "note" }, about.filter(Boolean).join(" · ")),
    );
  };
  return [
    facts(Object.entries(ranges).map(range)),
    html("h4", {}, "A call at each size that was measured"),
    [...points].sort((a, b) => a.work - b.work).map(row),
    note(placements.length > 1 ? division(report) : "One placement serves all sizes."),
    note(`The graph and the costs on this page are${model.at}.`),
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
  const at = (size) => sum(terms, (term) => term.reduce((p, f) => p * (f === name ? size : f), 1));
  const step = Object.values(steps ?? {})[0] ?? 1;
  return said((least) => {
    let [first, last] = [0, Math.floor((high - low) / step)];
    while (first < last) {
      const middle = Math.floor((first + last) / 2);
      if (at(low + middle * step) < least) first = middle + 1;
      else last = middle;
    }
    return `from ${name}=${low + first * step}`;
  });
}
