// Whole models, timed in turns. Each table is one race, and "×" is always speed: more is faster.

const INK = { "--colour": "var(--ink)" };
const ENGINES = new Map(Object.entries(JSON.parse(byId("verdict").dataset.engines)));
const called = (backend) => ENGINES.get(backend) ?? backend;

// `rows` are [label, paint, ms, speed].
function raceRows(rows) {
  rows.sort((a, b) => a[2] - b[2]);
  // One that is far behind would flatten the others, so its bar is cut short.
  const longest = 1.1 * greatest(rows, ([, , ms]) => (ms < 4 * rows[0][2] ? ms : 0));
  return rows.map(([label, paint, ms, speed]) =>
    html(
      "div",
      { class: ms > longest ? "row cut" : "row" },
      barCells(label, [[paint, Math.min(1, ms / longest)]], duration(ms), times(speed)),
    ),
  );
}

function engineRace(model) {
  const { median, over, ms, engines, left_out = {} } = model.speedup;
  const fastest = new Map(Object.entries(engines)).get(over);
  return [
    raceRows([
      [html("b", {}, "This module"), INK, ms, median],
      ...Object.entries(engines).map(([name, own]) => [
        called(name),
        model.paint(name),
        own,
        fastest / own,
      ]),
    ]),
    note(
      `One race${model.at}: the saved module, and each engine called directly on the original ` +
        `model. × is speed against ${called(over)}, so more is faster.`,
    ),
    Object.entries(left_out).map(([name, why]) =>
      note(`${called(name)} was left out: ${sentence(why)}`),
    ),
  ];
}

function baselineRace(model) {
  const rows = Object.entries(model.baselines),
    own = model.isFirst && model.report.search?.winner_ms;
  const behind = Object.entries((model.isFirst && model.report.far_behind) || {});
  if (!rows.length && !behind.length)
    return note("None was timed. A placement that is pinned or replayed has no baselines.");
  return [
    raceRows([
      ...(own ? [[html("b", {}, "Best placement"), INK, own, 1]] : []),
      ...rows.map(([name, ms]) => [name, model.paint(name), ms, own ? own / ms : undefined]),
    ]),
    note(
      `A race during the search${model.at}: the whole model on one backend, run by Collage. ` +
        (model.speedup ? "It was at another time than the race above, so do not mix the two. " : "") +
        (own ? "× is speed against the best placement." : ""),
    ),
    behind.length > 0 &&
      note(
        "Too slow to race, by the sum of their costs: " +
          `${behind.map(([name, ms]) => `${name} (${duration(ms)})`).join(", ")}.`,
      ),
  ];
}
