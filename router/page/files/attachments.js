// Images that wait to go with the chat's next message: picked, pasted or dropped.

import { byId, html } from "./view.js";

const tray = byId("attached");

export const thumbnail = (url) => html("img", { class: "thumbnail", src: url, alt: "An attached image" });

function attach(file) {
  const reader = new FileReader();
  const chip = html("button", { type: "button", title: `Remove ${file.name}` });
  chip.addEventListener("click", () => chip.remove());
  reader.addEventListener("load", () => chip.append(thumbnail(reader.result)));
  reader.addEventListener("error", () => chip.append(`Cannot read ${file.name}`));
  reader.readAsDataURL(file);
  tray.append(chip);
}

function attachFrom(event, transfer) {
  if (!transfer.files.length) return;
  event.preventDefault();
  [...transfer.files].forEach(attach);
}

// Their data URLs. It empties the tray.
export function takeAttachments() {
  const urls = [...tray.querySelectorAll("img")].map((image) => image.src);
  tray.replaceChildren();
  return urls;
}

export function startAttachments() {
  const [picker, box] = [byId("picker"), byId("message")];
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", (event) => {
    attachFrom(event, picker);
    picker.value = "";
  });
  box.addEventListener("paste", (event) => attachFrom(event, event.clipboardData));
  box.addEventListener("drop", (event) => attachFrom(event, event.dataTransfer));
}
