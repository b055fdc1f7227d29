// Polls the router, and decides between the cluster, the key form and the notice that the router is away.

import { ask, hasKey, setKey } from "./api.js";
import { startChat } from "./chat.js";
import { showFlow } from "./flow.js";
import { showPlots } from "./plots.js";
import { showRequests, startRequests } from "./requests.js";
import { showTiles } from "./tiles.js";
import { byId, duration } from "./view.js";

const POLL_MS = 1000;
const PATIENCE_MS = 5000;
const main = document.querySelector("main");
let heardAt = null;

function showState(text, tone) {
  const state = byId("state");
  if (state.textContent !== text) state.textContent = text;
  state.className = `pill ${tone}`;
  byId("unlock").hidden = byId("away").hidden = true;
}

function healthOf({ workers }) {
  if (!workers.some((w) => w.role === "decode" && w.state === "ready")) return ["No decode worker", "bad"];
  const unready = workers.filter((w) => w.state !== "ready").length;
  return unready ? [`Serving, ${unready} not ready`, "warn"] : ["Serving", "good"];
}

function showCluster(cluster, activity) {
  heardAt = new Date();
  showState(...healthOf(cluster));
  main.hidden = false;
  main.classList.remove("stale");
  document.title = `${cluster.model} · Baton`;
  byId("model").textContent = cluster.model;
  byId("about").textContent = `${cluster.version} · up ${duration(activity.uptime_s * 1000)}`;
  showTiles(activity);
  showFlow(cluster, activity);
  showPlots(activity);
  showRequests(activity);
}

function showKeyForm() {
  showState("Locked", "warn");
  main.hidden = true;
  byId("unlock").hidden = false;
  byId("unlock-reason").textContent = hasKey()
    ? "The router did not accept that key."
    : "This router needs a key. It is kept in this tab only.";
  byId("key").focus();
}

function showAway(error) {
  showState("Router away", "bad");
  main.classList.add("stale");
  const cause = error.status ? `answers "${error.message}"` : "does not answer";
  const age = heardAt ? ` What you see is from ${heardAt.toLocaleTimeString()}.` : "";
  const text = `The router ${cause}. Still trying.${age}`;
  if (byId("away").textContent !== text) byId("away").textContent = text;
  byId("away").hidden = false;
}

const read = async (path) => (await ask(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();

function scheduleNextPoll() {
  setTimeout(document.hidden ? scheduleNextPoll : poll, POLL_MS);
}

async function poll() {
  let answers;
  try {
    answers = await Promise.all([read("cluster"), read("activity")]);
  } catch (error) {
    if (error.status === 401) return showKeyForm();
    showAway(error);
  }
  scheduleNextPoll();
  if (answers) showCluster(...answers);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  showState("Connecting", "");
  poll();
});

startChat();
startRequests();
poll();
