// Calls to the service. Paths are relative to the page, so they keep its route prefix.

const ITEM = `drover-key:${location.pathname}`;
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

export async function call(path, { body, signal }) {
  const headers = body ? { "content-type": "application/json" } : {};
  // A header is bytes, and the service reads them as UTF-8.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The service answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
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
