// The headline figures.

import { amount, byId, duration, html, percent, plural, ratio, sum } from "./view.js";

function tile(title, figure, note, tone = "") {
  return html("div", { class: "card" },
    html("dt", { class: "quiet" }, title),
    html("dd", { class: `figure ${tone}` }, figure),
    html("dd", { class: "quiet" }, note));
}

function delayTile(title, { count, p50_us, p95_us, p99_us }) {
  const word = (us) => duration(count ? us / 1000 : null);
  return tile(`${title}, p50`, word(p50_us), `p95 ${word(p95_us)}, p99 ${word(p99_us)}`);
}

export function showTiles(activity) {
  const latest = activity.window;
  const slots = activity.slots.slice(-latest.seconds / activity.slot_s).filter(Boolean);
  const seconds = Math.max(activity.slot_s, Math.min(latest.seconds, activity.uptime_s));
  const total = (name) => sum(slots, (slot) => slot[name]);
  const drafts = total("accepted") + total("rejected");
  const trouble = `${plural(activity.failovers, "failover")}, ${plural(activity.lost_workers, "worker")} lost`;
  byId("tiles").replaceChildren(
    tile("Requests a second", amount(total("requests") / seconds), `over the last ${latest.seconds} s`),
    tile("Tokens out a second", amount(total("generated") / seconds), `${amount(total("prompt") / seconds)} in`),
    delayTile("First token", latest.first_token),
    delayTile("Between outputs", latest.token_gap),
    tile("Cache hits", percent(ratio(total("cached"), total("prompt"))), "of prompt tokens"),
    tile("Drafts accepted", percent(ratio(total("accepted"), drafts)), `of ${amount(drafts)} tokens`),
    tile("Failed or rejected", amount(total("failed")), trouble, total("failed") ? "bad" : ""));
}
