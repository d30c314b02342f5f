// A card for each model, and one line about the cluster.

import { hue } from "./charts.js";
import { count, el, number, sum } from "./dom.js";

const COLUMNS = ["Replica", "State", "Busy", "Node", "Engine build", "Hardware"];

export function cards(status, sample) {
  if (!status.models.length) return [el("p", { class: "card quiet" }, "There are no models to show.")];
  return status.models.map((model) => card(model, sample.models.get(model.name)?.speed ?? 0));
}

export function summary({ nodes, ingresses }) {
  if (!nodes.length) return "";
  const reserved = (kind, label) => {
    const total = sum(nodes.map((node) => node[kind]));
    const used = total - sum(nodes.map((node) => node[`free_${kind}`]));
    return total && `${+used.toFixed(2)} of ${number(total)} ${label} reserved`;
  };
  const serving = count(sum(ingresses.map((each) => each.running_replicas)), "ingress replica");
  return dotted(count(nodes.length, "node"), reserved("cpus", "CPUs"), reserved("gpus", "GPUs"), serving);
}

const dotted = (...parts) => parts.filter(Boolean).join(" · ");
const state = (name) => el("span", { class: "state", "data-state": name }, name);

function card(model, speed) {
  const figures = {
    replicas: model.running_replicas,
    "busy slots": `${model.busy_slots}/${model.slots}`,
    "in flight": model.in_flight,
    "tokens/s": number(speed),
  };
  const about = dotted(
    model.task,
    model.context && `${number(model.context)}-token context`,
    model.aliases.length && `also ${model.aliases.join(", ")}`,
  );
  const head = el("tr", {}, COLUMNS.map((name) => el("th", {}, name)));
  const body = model.replicas.flatMap((replica) => rows(replica, model));
  return el(
    "article",
    { class: "card model", "data-name": model.name },
    el(
      "div",
      { class: "top" },
      el(
        "div",
        { class: "title" },
        el("div", { class: "row" }, el("h2", { class: hue(model.name) }, model.name), state(model.state)),
        about && el("p", { class: "quiet" }, about),
      ),
      el("dl", {}, Object.entries(figures).map(([name, value]) =>
        el("div", {}, el("dt", {}, name), el("dd", {}, value)))),
    ),
    model.reason && el("p", { class: "reason", "data-state": model.state }, model.reason),
    body.length > 0 && el("table", {}, el("thead", {}, head), el("tbody", {}, body)),
  );
}

function rows(replica, model) {
  const cell = (index, ...children) => el("td", { "data-label": COLUMNS[index] }, ...children);
  const place = (node, build, hardware) =>
    [node, build, hardware].map((text, index) => cell(3 + index, text || "–"));
  const [first = place(replica.node_id?.slice(0, 8)), ...others] = replica.processes.map(
    (process) => place(process.node, process.build, hardware(process)),
  );
  const own = [cell(0, el("code", {}, replica.id)), cell(1, state(replica.state)), cell(2, replica.busy_slots)];
  const note = dotted(
    replica.outdated && "runs an earlier config",
    replica.restarts && count(replica.restarts, "restart"),
    replica.reason !== model.reason && replica.reason,
  );
  return [
    el("tr", { class: "replica" }, own, first),
    ...others.map((cells) => el("tr", {}, el("td", { colspan: 3 }), cells)),
    note && el("tr", {}, el("td", { class: "note", colspan: COLUMNS.length }, note)),
  ];
}

function hardware({ gpus, threads, cores }) {
  const spans = [];
  for (const core of [...(cores ?? [])].sort((a, b) => a - b)) {
    if (spans.at(-1)?.last === core - 1) spans.at(-1).last = core;
    else spans.push({ first: core, last: core });
  }
  const listed = spans.map(({ first, last }) => (first === last ? first : `${first}-${last}`));
  return dotted(
    gpus.length && `GPU ${gpus.join(",")}`,
    count(threads, "thread"),
    spans.length && `${cores.length === 1 ? "core" : "cores"} ${listed.join(",")}`,
  );
}
