// What the page has seen since it was opened.

import { sum } from "./dom.js";

export const KEPT_S = 300;
// Tokens are counted when their request ends, so a shorter window would show only spikes.
const WINDOW_S = 10;

export class History {
  samples = [];
  #highest = new Map();

  add(status, time) {
    const gained = new Map(status.models.map((model) => [model.name, this.#gained(model)]));
    const sample = { time, gained, models: new Map() };
    this.samples = [...this.samples.filter((old) => old.time >= time - KEPT_S), sample];
    const start = Math.max(0, this.samples.findLastIndex((old) => old.time <= time - WINDOW_S));
    const [since, ...later] = this.samples.slice(start);
    for (const model of status.models) {
      const tokens = sum(later.map((each) => each.gained.get(model.name) ?? 0));
      sample.models.set(model.name, {
        load: model.in_flight,
        replicas: model.running_replicas,
        speed: time > since.time ? tokens / (time - since.time) : 0,
      });
    }
    return sample;
  }

  // Each ingress replica has totals of its own, and may leave or answer with an older view.
  #gained(model) {
    let gained = 0;
    for (const [ingress, { generated_tokens: now }] of Object.entries(model.totals)) {
      const id = `${ingress}/${model.name}`;
      const before = this.#highest.get(id) ?? now;
      this.#highest.set(id, Math.max(before, now));
      gained += Math.max(0, now - before);
    }
    return gained;
  }
}
