// Stacked areas, one layer for each model.

import { el, number, sum } from "./dom.js";

const CHARTS = { load: "Requests in flight", replicas: "Replicas", speed: "Tokens per second" };
const GAP_S = 5;
const hues = new Map();

export function hue(name) {
  if (!hues.has(name)) hues.set(name, `hue-${hues.size % 8}`);
  return hues.get(name);
}

export const charts = (samples) => Object.keys(CHARTS).map((field) => chart(samples, field));

function chart(samples, field) {
  const names = [...new Set(samples.flatMap((sample) => [...sample.models.keys()]))];
  const value = (sample, name) => sample.models.get(name)?.[field] ?? 0;
  const stacked = (sample, layers) => sum(names.slice(0, layers).map((n) => value(sample, n)));
  const last = samples.at(-1);
  const top = ceiling(Math.max(...samples.map((sample) => stacked(sample))));
  const span = Math.max(30, last.time - samples[0].time);
  const point = (sample, layers) =>
    `${(100 - ((last.time - sample.time) / span) * 100).toFixed(2)},` +
    `${(100 - (stacked(sample, layers) / top) * 100).toFixed(2)}`;

  const layers = names.flatMap((name, index) => {
    const runs = stretches(samples, (sample) => value(sample, name) > 0);
    const edge = (run, level) => run.map((sample) => point(sample, level)).join("L");
    const lines = runs.map((run) => `M${edge(run, index + 1)}`);
    const areas = runs.map((run, n) => `${lines[n]}L${edge([...run].reverse(), index)}Z`);
    return [
      el("path", { class: `area ${hue(name)}`, d: areas.join("") }),
      el("path", { class: `line ${hue(name)}`, d: lines.join("") }),
    ];
  });
  const grid = el("path", { class: "grid", d: "M0,0H100M0,50H100M0,100H100" });
  const box = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true };
  const ago = span < 120 ? `${Math.round(span)} s ago` : `${Math.round(span / 60)} min ago`;
  return el(
    "figure",
    { class: "card chart", id: `chart-${field}` },
    el("figcaption", {}, CHARTS[field], el("strong", {}, number(stacked(last)))),
    el("div", { class: "y" }, [top, top / 2, 0].map((n) => el("span", {}, number(n)))),
    el("svg", box, grid, layers),
    el("div", { class: "x" }, el("span", {}, ago), el("span", {}, "now")),
  );
}

// The runs of samples worth drawing. A time without data stays empty.
function stretches(samples, matters) {
  const runs = [];
  let previous = null;
  samples.forEach((sample, index) => {
    if (!samples.slice(Math.max(0, index - 1), index + 2).some(matters)) {
      previous = null;
      return;
    }
    if (!previous || sample.time - previous.time > GAP_S) runs.push([]);
    runs.at(-1).push(sample);
    previous = sample;
  });
  return runs;
}

// A round number above `highest`, whose half is whole.
function ceiling(highest) {
  const scale = 10 ** Math.floor(Math.log10(Math.max(1, highest)));
  return [2, 4, 6, 8, 10, 20].map((step) => step * scale).find((top) => top > highest);
}
