// The table of usage by day, key and model.

import { byId, el, number, show } from "./dom.js";
import { read } from "./service.js";

const EVERY_MS = 10000;
const MOST_ROWS = 500;
const COLUMNS = {
  day: "Day (UTC)",
  key: "Key",
  model: "Model",
  requests: "Requests",
  prompt_tokens: "Prompt tokens",
  cached_tokens: "Of those, cached",
  generated_tokens: "Generated",
};
const [days, rows] = ["usage-days", "usage-rows"].map(byId);
let [askedAt, round] = [-Infinity, 0];

export function refreshIfDue() {
  if (performance.now() - askedAt >= EVERY_MS) refresh();
}

export async function refresh() {
  const mine = ++round;
  askedAt = performance.now();
  const outcome = await read(`usage?days=${days.value}`).catch((error) => error);
  // The page's own notice covers a server that has gone.
  if (mine !== round || outcome.state) return;
  show(rows, outcome instanceof Error ? [el("p", { class: "error" }, outcome.message)] : draw(outcome));
}

export function forget() {
  [askedAt, round] = [-Infinity, round + 1];
  rows.replaceChildren();
}

function draw({ usage, stored }) {
  const newest = usage.toSorted((a, b) => b.day.localeCompare(a.day)).slice(0, MOST_ROWS);
  const head = el("tr", {}, Object.values(COLUMNS).map((name) => el("th", {}, name)));
  const notes = [
    !usage.length && "No tokens have been used in this time.",
    usage.length > MOST_ROWS && `These are the newest ${MOST_ROWS} rows. \`drover usage\` has all.`,
    !stored && "With no state_dir, this is only what one ingress replica has seen since it started.",
  ];
  return [
    usage.length > 0 && el("table", {}, el("thead", {}, head), el("tbody", {}, newest.map(row))),
    ...notes.map((note) => note && el("p", { class: "quiet" }, note)),
  ].filter(Boolean);
}

function row(used) {
  const text = (value) => (typeof value === "number" ? number(value) : value || "–");
  const cell = ([field, label]) => el("td", { "data-label": label }, text(used[field]));
  return el("tr", {}, Object.entries(COLUMNS).map(cell));
}

days.addEventListener("change", refresh);
