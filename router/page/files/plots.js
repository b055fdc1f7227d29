// Line plots of the router's history. Pointing at one reads off that moment in all of them.

import { amount, byId, duration, html, percent, ratio, svg } from "./view.js";

const MARGIN = { left: 48, right: 4, top: 8, bottom: 18 };
const SPANS_S = [60, 120, 300];

const percentileOf = (name, key) => (slot) => (slot?.[name].count ? slot[name][key] / 1000 : null);
const delayLines = (name) => [
  { name: "p50", hue: "prefill", of: percentileOf(name, "p50_us") },
  { name: "p95", hue: "decode", look: "thin", of: percentileOf(name, "p95_us") },
  { name: "p99", hue: "queue", look: "thin", of: percentileOf(name, "p99_us") },
];

// A line's `of` takes a slot, which is null if nothing happened in it, and gives null for no point.
const PLOTS = [
  { title: "Time to first token", word: duration, lines: delayLines("first_token") },
  { title: "Time between outputs", word: duration, lines: delayLines("token_gap") },
  { title: "Cache hit rate", word: percent, top: 1, lines: [
    { name: "actual", hue: "prefill", of: (slot) => slot && ratio(slot.cached, slot.prompt) },
    { name: "predicted", hue: "queue", look: "dotted", of: (slot) => slot && ratio(slot.predicted, slot.prompt) },
  ] },
  { title: "Tokens a second", word: amount, lines: [
    { name: "generated", hue: "decode", of: (slot, seconds) => (slot?.generated ?? 0) / seconds },
    { name: "prefilled", hue: "prefill", of: (slot, seconds) => (slot ? slot.prompt - slot.cached : 0) / seconds },
  ] },
];

let shown = null; // { slots, slotS, spanS }
let pointed = null; // the share of the way along the time axis

function roundTop(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

// A point with no neighbour is drawn as a small ring.
function pathOf(values, x, y) {
  return values.map((value, i) => {
    if (value === null) return "";
    const point = `${x(i).toFixed(1)} ${y(value).toFixed(1)}`;
    if ((values[i - 1] ?? null) !== null) return `L${point}`;
    return (values[i + 1] ?? null) === null ? `M${point}m-2 0a2 2 0 0 0 4 0a2 2 0 0 0-4 0` : `M${point}`;
  }).join("");
}

function axes(plot, top, y, right, height) {
  const timeLabel = (x, anchor, text) => svg("text", { x, y: height - 3, "text-anchor": anchor }, text);
  return [
    ...[0, top / 2, top].flatMap((level) => [
      svg("line", { x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: MARGIN.left - 6, y: y(level) + 4, "text-anchor": "end" }, level ? plot.word(level) : "0"),
    ]),
    timeLabel(MARGIN.left, "start", `${shown.spanS / 60} min ago`),
    timeLabel(right, "end", "now"),
  ];
}

function draw(plot) {
  const { width, height } = plot.canvas.getBoundingClientRect();
  const series = plot.lines.map((line) => shown.slots.map((slot) => line.of(slot, shown.slotS)));
  const top = plot.top ?? roundTop(Math.max(0, ...series.flat()));
  const [right, floor, last] = [width - MARGIN.right, height - MARGIN.bottom, shown.slots.length - 1];
  const x = (i) => MARGIN.left + ((right - MARGIN.left) * i) / last;
  const y = (value) => floor - ((floor - MARGIN.top) * value) / top;
  const at = pointed === null ? last : Math.round(pointed * last);
  plot.canvas.replaceChildren(
    ...axes(plot, top, y, right, height),
    ...(pointed === null ? [] : [svg("line", { x1: x(at), x2: x(at), y1: MARGIN.top, y2: floor })]),
    ...plot.lines.map((line, i) =>
      svg("path", { class: `${line.hue} ${line.look ?? ""}`, d: pathOf(series[i], x, y) })));
  plot.legend.replaceChildren(...plot.lines.map((line, i) =>
    html("span", { class: `key ${line.hue}` }, `${line.name} ${plot.word(series[i][at])}`)));
}

function point(event) {
  const box = event.currentTarget.getBoundingClientRect();
  const share = (event.clientX - box.left - MARGIN.left) / (box.width - MARGIN.left - MARGIN.right);
  pointed = event.type === "pointerleave" ? null : Math.min(1, Math.max(0, share));
  PLOTS.forEach(draw);
}

function create(plot) {
  plot.canvas = svg("svg", { role: "img", "aria-label": plot.title });
  plot.legend = html("div", { class: "legend row quiet" });
  plot.canvas.addEventListener("pointermove", point);
  plot.canvas.addEventListener("pointerleave", point);
  return html("figure", { class: "card" }, html("h2", {}, plot.title), plot.legend, plot.canvas);
}

export function showPlots({ slots, slot_s, uptime_s }) {
  if (!shown) byId("plots").append(...PLOTS.map(create));
  const spanS = SPANS_S.find((seconds) => seconds >= uptime_s) ?? SPANS_S.at(-1);
  shown = { slots: slots.slice(-spanS / slot_s), slotS: slot_s, spanS };
  PLOTS.forEach(draw);
}
