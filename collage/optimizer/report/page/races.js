// Whole models, timed in turns. Each table is one race, and "×" is always speed: more is faster.

const ENGINES = new Map(Object.entries(JSON.parse(byId("verdict").dataset.engines)));
const called = (backend) => ENGINES.get(backend) ?? backend;

// `rows` are [label, paint, ms, speed].
function raceRows(rows) {
  rows.sort((a, b) => a[2] - b[2]);
  // One that is far behind the first two would flatten them, so its bar is cut short.
  const longest = 1.1 * greatest(rows, ([, , ms], i) => (i < 2 || ms < 4 * rows[0][2] ? ms : 0));
  return rows.map(([label, paint, ms, speed]) =>
    html(
      "div",
      { class: ms > longest ? "row cut" : "row" },
      barCells(label, [[paint, Math.min(1, ms / longest)]], duration(ms), times(speed)),
    ),
  );
}

const standing = ({ median, over, outcome }, { budget }) =>
  html(
    "span",
    { class: outcome === "loss" ? "loss" : "note" },
    `${times(median)} the speed of ${called(over)}${budget ? " in fp32" : ""}`,
    outcome !== "win" && `, a ${outcome}`,
  );

// The race behind the first line, or else the one on all of the user's calls.
function engineRace(model, whole) {
  const race = headline(model, whole).race ?? (whole.speedup?.calls && whole.speedup);
  if (!race) return null;
  const { median, over, ms, engines, calls, left_out = {} } = race,
    { parts = [], calls: all } = whole.speedup;
  const which = race === model.report.traffic ? ` with ${model.report.when}` : "";
  const subject = calls > 1 ? `The mean of your ${calls} calls${which}` : calls ? `Your call${which}` : `One race${at(model.point)}`;
  const part = (own) =>
    html(
      "div",
      { class: "card part" },
      html(
        "span",
        { class: "head" },
        html("span", {}, `${percent(own.calls / all)} with ${own.when}`),
        html("span", { class: "value" }, duration(own.ms)),
      ),
      standing(own, whole),
    );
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
      `${subject}: the saved module, and each engine called directly on the original ` +
        `model${whole.budget ? ", in fp32" : ""}. × is speed against ${called(over)}, so more is faster.`,
    ),
    Object.entries(left_out).map(([name, why]) =>
      note(`${called(name)} was left out: ${sentence(why)}`),
    ),
    parts.length > 0 && [html("h4", {}, "Your calls"), parts.map(part)],
  ];
}

function baselineRace(model, raced) {
  const rows = Object.entries(model.baselines),
    own = model.isFirst && model.report.search?.winner_ms;
  const behind = [...model.farBehind],
    { replayed, pins = {} } = model.report.reasons ?? {};
  if (!rows.length && !behind.length) {
    const flag = replayed ? "--placement" : Object.keys(pins).length > 0 && "--pin";
    return note(flag ? `None was timed, since ${flag} was given.` : "None was timed.");
  }
  return [
    rows.length > 0 && [
      raceRows([
        ...(own ? [[html("b", {}, "Best placement"), INK, own, 1]] : []),
        ...rows.map(([name, ms]) => [name, model.paint(name), ms, own ? own / ms : undefined]),
      ]),
      note(
        `A race during the search${model.at}: the whole model on one backend, run by Collage. ` +
          (raced ? "It was at another time than the race above, so do not mix the two. " : "") +
          (own ? "× is speed against the best placement." : ""),
      ),
    ],
    behind.length > 0 &&
      note(
        "Too slow to race, by the sum of their costs: " +
          `${behind.map(([name, ms]) => `${name} (${duration(ms)})`).join(", ")}.`,
      ),
  ];
}
