// Reads the status each second, and asks for a key when the service wants one.

import { charts } from "./charts.js";
import * as chat from "./chat.js";
import { byId, el, show } from "./dom.js";
import { History } from "./history.js";
import { cards, summary } from "./models.js";
import { hasKey, read, setKey } from "./service.js";
import * as usage from "./usage.js";

const EVERY_MS = 1000;
// The ingress asks the controller every two seconds.
const STALE_S = 8;
const main = document.querySelector("main");
let seen = new History();
let round = 0;
let trueAt = null;

async function refresh() {
  const mine = ++round;
  const outcome = await read("status").catch((error) => error);
  if (mine !== round) return; // The key has changed since this was asked.
  if (outcome.status === 401) return lock(hasKey() ? outcome.message : "");
  setTimeout(() => mine === round && refresh(), EVERY_MS);
  if (outcome instanceof Error) complain(outcome);
  else draw(outcome);
}

function draw(status) {
  const [now, stale] = [Date.now() / 1000, status.age_s > STALE_S];
  trueAt = now - status.age_s;
  // Old figures drawn at the present time would look like steady load.
  if (!stale || !seen.samples.length) seen.add(status, now);
  show(byId("charts"), charts(seen.samples));
  show(byId("models"), cards(status, seen.samples.at(-1)));
  show(byId("cluster"), [new Text(summary(status))]);
  chat.offer(status.models);
  usage.refreshIfDue();
  const hung = `Ray Serve's controller does not answer, so nothing can scale. ${howOld()}`;
  notices([...(stale ? [hung] : []), ...status.problems]);
  const unlocked = byId("login").contains(document.activeElement);
  mode(stale ? "stale" : "live", stale ? `${duration(status.age_s)} old` : "live");
  if (unlocked) main.focus({ preventScroll: true });
}

function complain(error) {
  notices([`${error.message} ${trueAt ? `${howOld()} ` : ""}Trying again.`]);
  mode(error.state ?? "offline");
}

// A clock time, since a screen reader would read out an age again each second.
function howOld() {
  const time = new Date(trueAt * 1000).toLocaleTimeString([], { timeStyle: "short" });
  return `This is how it was at ${time}.`;
}

const duration = (s) => (s < 120 ? `${Math.round(s)} s` : `${Math.round(s / 60)} min`);

function notices(texts) {
  show(byId("trouble"), texts.map((text) => el("p", {}, text)));
  byId("trouble").hidden = !texts.length;
}

function lock(refusal) {
  round++;
  setKey("");
  [seen, trueAt] = [new History(), null];
  notices([]);
  usage.forget();
  chat.clear();
  chat.offer([]);
  for (const id of ["charts", "models", "cluster"]) byId(id).replaceChildren();
  byId("refusal").textContent = refusal;
  mode("locked");
  byId("key").focus();
}

function mode(name, text = name) {
  show(byId("link"), [new Text(text)]);
  byId("link").dataset.state = main.dataset.state = name;
  byId("login").hidden = name !== "locked";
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
