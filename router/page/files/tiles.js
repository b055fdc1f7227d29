// The headline figures.

import { amount, byId, duration, html, percent, plural, ratio, sum } from "./view.js";

const WINDOW_S = 30;

function tile(title, figure, note, tone = "") {
  return html("div", { class: "card" },
    html("dt", { class: "quiet" }, title),
    html("dd", { class: `figure ${tone}` }, figure),
    html("dd", { class: "quiet" }, note));
}

function delayTile(title, tallies) {
  const mean = ratio(sum(tallies, (t) => t.sum_us) / 1000, sum(tallies, (t) => t.count));
  const worst = Math.max(...tallies.map((t) => t.worst_us)) / 1000;
  return tile(title, duration(mean), mean === null ? "mean" : `mean; worst ${duration(worst)}`);
}

export function showTiles(activity) {
  const slots = activity.slots.slice(-WINDOW_S / activity.slot_s).filter(Boolean);
  const seconds = Math.max(activity.slot_s, Math.min(WINDOW_S, activity.uptime_s));
  const total = (name) => sum(slots, (slot) => slot[name]);
  const drafts = total("accepted") + total("rejected");
  const trouble = `${plural(activity.failovers, "failover")}, ${plural(activity.lost_workers, "worker")} lost`;
  byId("tiles").replaceChildren(
    tile("Requests a second", amount(total("requests") / seconds), `over the last ${WINDOW_S} s`),
    tile("Tokens out a second", amount(total("generated") / seconds), `${amount(total("prompt") / seconds)} in`),
    delayTile("First token", slots.map((slot) => slot.first_token)),
    delayTile("Between outputs", slots.map((slot) => slot.token_gap)),
    tile("Cache hits", percent(ratio(total("cached"), total("prompt"))), "of prompt tokens"),
    tile("Drafts accepted", percent(ratio(total("accepted"), drafts)), `of ${amount(drafts)} tokens`),
    tile("Failed or rejected", amount(total("failed")), trouble, total("failed") ? "bad" : ""));
}
