// Reads the status each second, and asks for a key when the service wants one.

import { charts } from "./charts.js";
import * as chat from "./chat.js";
import { byId, show } from "./dom.js";
import { History } from "./history.js";
import { cards, summary } from "./models.js";
import { call, hasKey, setKey } from "./service.js";

const EVERY_MS = 1000;
const TIMEOUT_MS = 10000;
const main = document.querySelector("main");
let seen = new History();
let round = 0;

async function refresh() {
  const mine = ++round;
  const outcome = await call("status", { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((response) => response.json())
    .catch((error) => error);
  if (mine !== round) return; // The key has changed since this was asked.
  if (outcome.status === 401) return lock(hasKey() ? outcome.message : "");
  setTimeout(() => mine === round && refresh(), EVERY_MS);
  if (outcome instanceof Error) complain(outcome);
  else draw(outcome);
}

function draw(status) {
  const sample = seen.add(status, Date.now() / 1000);
  show(byId("charts"), charts(seen.samples));
  show(byId("models"), cards(status, sample));
  show(byId("cluster"), [new Text(summary(status))]);
  chat.offer(status.models);
  mode("live");
}

function complain(error) {
  const cause = error.status ? error.message : "The service does not answer.";
  const stale = seen.samples.at(-1)?.time;
  const since = stale ? ` This is how it was at ${new Date(stale * 1000).toLocaleTimeString()}.` : "";
  show(byId("trouble"), [new Text(`${cause}${since} Trying again.`)]);
  mode("offline");
}

function lock(refusal) {
  round++;
  setKey("");
  seen = new History();
  chat.clear();
  chat.offer([]);
  for (const id of ["charts", "models", "cluster"]) byId(id).replaceChildren();
  byId("refusal").textContent = refusal;
  mode("locked");
  byId("key").focus();
}

function mode(name) {
  show(byId("link"), [new Text(name)]);
  byId("link").dataset.state = main.dataset.state = name;
  byId("login").hidden = name !== "locked";
  byId("trouble").hidden = name !== "offline";
  byId("forget").hidden = !hasKey();
  main.hidden = !seen.samples.length;
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  refresh();
});
byId("forget").addEventListener("click", () => lock(""));
refresh();
