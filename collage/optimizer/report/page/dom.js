// Elements and numbers. Names are the user's, so text enters the page only as text nodes.

const byId = (id) => document.getElementById(id);

function filled(element, settings, children) {
  for (const [key, value] of Object.entries(settings)) {
    if (key === "style")
      for (const [k, v] of Object.entries(value)) element.style.setProperty(k, v);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== undefined && value !== false) element.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const SVG = byId("graph").namespaceURI;
const html = (tag, settings = {}, ...children) =>
  filled(document.createElement(tag), settings, children);
const svg = (tag, settings = {}, ...children) =>
  filled(document.createElementNS(SVG, tag), settings, children);

function refill(element, ...children) {
  element.replaceChildren();
  return filled(element, {}, children);
}

const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);
const greatest = (items, of) => items.reduce((most, item, i) => Math.max(most, of(item, i)), 0);
const distinct = (items) => [...new Set(items)];

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function duration(ms) {
  if (typeof ms !== "number") return "unknown";
  const [amount, unit] = ms < 1 ? [ms * 1e3, "µs"] : [ms, "ms"];
  return `${amount >= 100 || !amount ? Math.round(amount) : amount.toFixed(amount < 10 ? 2 : 1)} ${unit}`;
}

function percent(share) {
  if (!(share > 0)) return "0%";
  return share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.0995 ? 1 : 0)}%`;
}

// A ratio of speeds. Nothing else on the page is written with this sign.
function times(speed) {
  if (!(speed > 0 && speed < Infinity)) return "";
  return `${speed < 0.1 ? +speed.toPrecision(1) : speed.toFixed(speed < 10 ? 2 : 0)}×`;
}

function listed(words, most, joint = "and") {
  const shown =
    words.length > most ? [...words.slice(0, most - 1), `${words.length - most + 1} more`] : words;
  return shown.length > 1 ? `${shown.slice(0, -1).join(", ")} ${joint} ${shown.at(-1)}` : shown[0];
}

const sentence = (text) => (/[.?!]$/.test(text) ? text : `${text}.`);
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const section = (title, ...children) => html("section", {}, html("h3", {}, title), children);
const note = (text) => html("p", { class: "note" }, text);
const facts = (pairs) =>
  html(
    "dl",
    { class: "facts" },
    pairs.map(([key, value]) => value && [html("dt", {}, key), html("dd", {}, value)]),
  );

// A list that shows its first few items, and makes the others only when they are asked for.
function abridged(items, first, make) {
  if (items.length <= first + 1) return html("div", {}, items.map(make));
  const list = html("div", { tabindex: -1 }, items.slice(0, first).map(make));
  const onclick = (event) => {
    event.currentTarget.remove();
    filled(list, {}, items.slice(first).map(make)).focus({ preventScroll: true });
  };
  return filled(list, {}, [
    html("button", { class: "link more", onclick }, `Show ${items.length - first} more`),
  ]);
}
