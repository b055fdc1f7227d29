// The table of requests, with where each one's time went.

import { NOTHING, STAGES, bar, byId, duration, holdsSelection, html, plural, shortId } from "./view.js";

const TONES = { ok: "good", cancelled: "quiet", invalid: "warn" };
const EMPTY = {
  recent: "No request has ended yet.",
  running: "No request is running.",
  slowest: "No request has ended in the last five minutes.",
};

const table = document.querySelector("#requests table");
let latest = null;
let list = "recent";

const waitOf = (request) => request.first_token_ms ?? request.total_ms;
const cell = (text, attributes = {}) => html("td", attributes, text);
const number = (text, extra = "") => cell(text, { class: `number ${extra}` });
const count = (request, name) => number(request.choices ? request[name].toLocaleString("en") : NOTHING);

function outcomeCell(request) {
  const { outcome, status, error, finish, failovers } = request;
  const text = outcome === "ok" ? (finish ?? "ok") : error ? `${status} ${error}` : (outcome ?? `in ${request.stage}`);
  const tone = outcome ? (TONES[outcome] ?? "bad") : "";
  return html("td", {}, html("span", { class: tone }, text),
    failovers ? html("span", { class: "warn" }, ` · ${plural(failovers, "failover")}`) : null);
}

function routeCell({ prefill_worker, decode_worker }) {
  if (!decode_worker) return cell(NOTHING);
  return cell(`${prefill_worker ? shortId(prefill_worker) : "local"} → ${shortId(decode_worker)}`, { class: "id" });
}

function stageCell(request, stage) {
  const ms = request[`${stage}_ms`];
  const isLongest = STAGES.every((other) => request[`${other}_ms`] <= ms);
  return ms ? number(duration(ms), isLongest ? "longest" : "") : number(NOTHING);
}

// Title, classes and cell. A narrow screen leaves out the `wide` ones.
const COLUMNS = [
  ["Arrived", "wide", (r) => cell(new Date(r.time).toLocaleTimeString("en-GB"), { title: r.time })],
  ["Request", "wide", (r) => cell(r.id, { class: "id", title: `${r.id}\n${r.path}` })],
  ["Outcome", "", outcomeCell],
  ["Route", "wide", routeCell],
  ["Prompt", "number wide", (r) => count(r, "prompt_tokens")],
  ["Cached", "number wide", (r) => count(r, "cached_tokens")],
  ["Out", "number wide", (r) => count(r, "completion_tokens")],
  ["First token", "number", (r) => number(duration(r.first_token_ms))],
  ["Total", "number", (r) => number(duration(r.total_ms))],
  ["", "", (r, longest) => cell(bar(STAGES.map((stage) => [stage, r[`${stage}_ms`]]), longest), { class: "stages" })],
  ...STAGES.map((stage) => [stage, `number key ${stage}`, (r) => stageCell(r, stage)]),
];

function row(request, longest) {
  return html("tr", {}, ...COLUMNS.map(([, look, cellOf]) => {
    const made = cellOf(request, longest);
    made.classList.toggle("wide", look.includes("wide"));
    return made;
  }));
}

function draw() {
  const requests = list === "slowest" ? [...latest.slowest].sort((a, b) => waitOf(b) - waitOf(a)) : latest[list];
  const longest = Math.max(...requests.map((request) => request.total_ms));
  table.tBodies[0].replaceChildren(...requests.map((request) => row(request, longest)));
  byId("no-requests").textContent = requests.length ? "" : EMPTY[list];
}

export function showRequests(activity) {
  if (latest && (byId("pause").checked || holdsSelection(table))) return;
  latest = activity;
  draw();
}

export function startRequests() {
  table.tHead.append(html("tr", {}, ...COLUMNS.map(([title, look]) => html("th", { class: look }, title))));
  const buttons = byId("lists").querySelectorAll("button");
  for (const button of buttons) {
    button.addEventListener("click", () => {
      list = button.value;
      for (const each of buttons) each.setAttribute("aria-pressed", each === button);
      draw();
    });
  }
}
