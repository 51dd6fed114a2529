// The other graphs that were tried, and the branch for the calls that one of them cannot take.

const GUARD_BRANCH = "calls that fail a guard";
const isGuardBranch = (report) => Boolean(report.when?.endsWith(GUARD_BRANCH));

// `next` is the report that follows this one among the branches.
function rewritesAccount({ report }, next, actions) {
  const { rewrites, could_read } = report;
  const [absent, tried] = [true, false].map((side) =>
    rewrites.filter((each) => (each.matched === false) === side),
  );
  const card = ({ name, used, speedup, reason }) => {
    const said = [speedup && `${speedup.toFixed(2)} times as fast`, reason].filter(Boolean);
    return html(
      "div",
      { class: "card rewrite" },
      html(
        "span",
        { class: "head" },
        html("b", {}, name),
        html("span", { class: used ? "value win" : "value" }, used ? "used" : "not used"),
      ),
      said.length > 0 && html("span", {}, sentence(capitalized(said.join(", ")))),
    );
  };
  return [
    tried.map(card),
    tried.filter((each) => each.speedup).length > 1 &&
      note("Each gain is over the module with the rewrites that are used above it."),
    absent.length > 0 &&
      note(`Not for this model: ${listed(absent.map((each) => each.name), Infinity)}.`),
    could_read && readHint(could_read),
    next &&
      isGuardBranch(next) &&
      html(
        "button",
        { class: "link", onclick: () => actions.show(next) },
        `See the graph for ${GUARD_BRANCH}`,
      ),
  ];
}

function readHint({ read, speedup }) {
  const flags = read.map((value) => `--read '${value.replaceAll("'", "'\\''")}'`);
  return html(
    "div",
    { class: "hint" },
    html(
      "p",
      {},
      "If your program ignores the padded positions, this flag would make the module about " +
        `${speedup.toFixed(1)} times as fast:`,
    ),
    html("code", { class: "name" }, flags.join(" ")),
  );
}

// `usual` is the report of the graph whose guard it is.
function guardAccount(usual, actions) {
  return [
    html(
      "p",
      {},
      "The usual graph checks each call. Packing, for one, needs a mask of zeros and ones, and an " +
        "error budget needs inputs that are not much fainter than yours. A call that fails a " +
        "check runs this graph, which assumes less. module.stats counts those as guarded_calls.",
    ),
    html("button", { class: "link", onclick: () => actions.show(usual) }, "See the usual graph"),
  ];
}
