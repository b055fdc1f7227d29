// Building elements and wording numbers. Strings always become text nodes, never markup.

export const STAGES = ["read", "queue", "prefill", "transfer", "decode"];
export const NOTHING = "–";

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child !== null));
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// `parts` are [class, amount] pairs, drawn as shares of `whole`.
export function bar(parts, whole) {
  return html("div", { class: "bar" }, ...parts.map(([name, amount]) => {
    const part = html("div", { class: name });
    part.style.width = `${whole ? (100 * amount) / whole : 0}%`;
    return part;
  }));
}

// Redrawing would take a selection away from someone who is copying an id.
export function holdsSelection(node) {
  const selection = getSelection();
  return !selection.isCollapsed && node.contains(selection.anchorNode);
}

export const sum = (items, amountOf) => items.reduce((total, item) => total + amountOf(item), 0);
export const ratio = (part, whole) => (whole ? part / whole : null);
export const shortId = (id) => id.slice(0, 6);
export const plural = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const rounded = (value) => Number(value >= 100 ? value.toFixed(0) : value.toPrecision(value >= 10 ? 3 : 2));

export const amount = (value) => (value === null ? NOTHING : COMPACT.format(value));
export const percent = (share) => (share === null ? NOTHING : `${Math.round(100 * share)}%`);

export function duration(ms) {
  if (ms === null) return NOTHING;
  if (ms < 1000) return `${rounded(ms)} ms`;
  if (ms < 120e3) return `${rounded(ms / 1e3)} s`;
  return ms < 7200e3 ? `${Math.round(ms / 60e3)} min` : `${Math.round(ms / 3600e3)} h`;
}
