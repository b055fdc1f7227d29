// A streaming chat with the served model.

import { ask, events } from "./api.js";
import { startAttachments, takeAttachments, thumbnail } from "./attachments.js";
import { byId, duration, html, plural, shortId } from "./view.js";

const FOLLOW_PX = 40;
const transcript = byId("transcript");
let messages = [];
let running = null; // the AbortController of the reply on its way

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < FOLLOW_PX;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

function addReply() {
  const [reasoning, content, note] = ["reasoning", "content", "note quiet"].map((name) => html("div", { class: name }));
  note.textContent = "…";
  transcript.append(html("div", { class: "turn assistant" }, reasoning, content, note));
  transcript.scrollTop = transcript.scrollHeight;
  return { reasoning, content, note };
}

// Returns a line about how the reply went.
async function stream(history, reply, signal) {
  const body = JSON.stringify({ messages: history, stream: true, stream_options: { include_usage: true } });
  const startedAt = performance.now();
  const response = await ask("v1/chat/completions", { method: "POST", body, signal });
  let firstMs, usage;
  for await (const event of events(response)) {
    firstMs ??= performance.now() - startedAt;
    usage = event.usage ?? usage;
    const delta = event.choices[0]?.delta ?? {};
    following(() => {
      if (delta.reasoning_content) reply.reasoning.append(delta.reasoning_content);
      if (delta.content) reply.content.append(delta.content);
    });
  }
  const route = ["prefill", "decode"].map((role) => response.headers.get(`x-baton-${role}`)).filter(Boolean);
  return [plural(usage.completion_tokens, "token"), `first after ${duration(firstMs)}`, route.map(shortId).join(" → ")]
    .filter(Boolean).join(" · ");
}

function contentOf(text, images) {
  if (!images.length) return text;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

async function send(text, images) {
  const [conversation, turn] = [messages, { role: "user", content: contentOf(text, images) }];
  transcript.append(html("div", { class: "turn user" }, ...images.map(thumbnail), text));
  const reply = addReply();
  running = new AbortController();
  byId("send").textContent = "Stop";
  const note = await stream([...conversation, turn], reply, running.signal).catch((error) => {
    if (running.signal.aborted) return "Stopped";
    reply.note.className = "note bad";
    return error instanceof TypeError ? "The router does not answer." : error.message;
  });
  following(() => (reply.note.textContent = note));
  // A turn without an answer is left out, or it would fail every later one too.
  if (reply.content.textContent) conversation.push(turn, { role: "assistant", content: reply.content.textContent });
  running = null;
  byId("send").textContent = "Send";
}

export function startChat() {
  const [form, box] = [byId("compose"), byId("message")];
  startAttachments();
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) return running.abort();
    const images = takeAttachments();
    if (box.value.trim() || images.length) send(box.value, images);
    box.value = "";
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) form.requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    takeAttachments();
    transcript.replaceChildren();
  });
}
