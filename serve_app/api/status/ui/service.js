// Calls to the service. Paths are relative to the page, so they keep its route prefix.

const ITEM = `drover-key:${location.pathname}`;
const TIMEOUT_MS = 10000;
let key = "";
try {
  key = sessionStorage.getItem(ITEM) ?? "";
} catch {
  // Storage is blocked, so the key lasts until the page is reloaded.
}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    if (key) sessionStorage.setItem(ITEM, key);
    else sessionStorage.removeItem(ITEM);
  } catch {
    // As above.
  }
}

const CAUSES = {
  draining: "The server is draining, or its ingress is restarting. It takes no new requests for now.",
  offline: "The server is offline, or can't be reached from here.",
};
// What a proxy answers when the ingress behind it is leaving, or has gone.
// Serve's HAProxy turns its own 503 into a 500.
const FROM_PROXY = { 404: "draining", 500: "draining", 503: "draining", 502: "offline", 504: "offline" };
const absent = (state) => Object.assign(new Error(CAUSES[state]), { state });

function offline() {
  throw absent("offline");
}

export async function call(path, { body, signal }) {
  const headers = body ? { "content-type": "application/json" } : {};
  // A header is bytes, and the service reads them as UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const options = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(offline);
  if (response.ok) return response;
  const { status } = response;
  const said = (await response.json().catch(() => null))?.error?.message;
  if (!said && FROM_PROXY[status]) throw absent(FROM_PROXY[status]);
  throw Object.assign(new Error(said ?? `The server answered ${status}.`), { status });
}

export async function read(path) {
  const response = await call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json().catch(offline);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(offline);
  let rest = "";
  for (let part = await next(); !part.done; part = await next()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line.trim() === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The reply was cut off.");
}
