// Requests to the router. Paths are relative, so the page also works under a proxy's prefix.

const KEY_ITEM = "baton-api-key";

// A browser may forbid storage; the key then lasts until the page is reloaded.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  withStorage((storage) => storage.setItem(KEY_ITEM, value));
}

// Throws an Error with the router's message and `status` for any answer but a success.
export async function ask(path, options) {
  const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { cache: "no-store", headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

// The JSON of each server-sent event. Throws if the stream reports an error or stops short.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("the reply was cut short");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
