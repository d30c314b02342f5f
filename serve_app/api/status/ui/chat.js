// The chat box. Sending a message is the only thing on the page that can wake a model.

import { byId, count, el, show } from "./dom.js";
import { call, events } from "./service.js";
import * as usage from "./usage.js";

const [picker, turns, message] = ["chat-model", "turns", "message"].map(byId);
let messages = [];
let running = null;

export function offer(models) {
  const fitting = models.filter((model) => model.task === "generate");
  // Neither its config nor its header has said, so it may be any kind of model.
  const unknown = models.filter((model) => !model.task);
  const chosen =
    [...fitting, ...unknown].find((model) => model.name === picker.value) ??
    fitting.find((model) => model.state === "ready") ??
    fitting.find((model) => model.state !== "failed") ??
    fitting[0] ??
    unknown[0];
  const options = (some) => some.map(({ name }) => el("option", { value: name }, name));
  const others = el("optgroup", { label: "May not be able to chat" }, options(unknown));
  show(picker, [...options(fitting), ...(unknown.length ? [others] : [])]);
  if (chosen && picker.value !== chosen.name) picker.value = chosen.name;
  picker.disabled = message.disabled = byId("send").disabled = !chosen;
  message.placeholder = chosen ? "Send a message" : "No model here can chat";
}

export function clear() {
  running?.abort();
  messages = [];
  turns.replaceChildren();
}

async function send(content) {
  const [thought, text, foot] = ["thought", "text", "foot"].map((name) => el("p", { class: name }));
  const turn = el("div", { class: "turn assistant writing" }, thought, text, foot);
  turns.append(el("div", { class: "turn user" }, el("p", {}, content)), turn);
  turns.scrollTop = turns.scrollHeight;
  const [conversation, asked, model] = [messages, { role: "user", content }, picker.value];
  const stream_options = { include_usage: true };
  const body = { model, messages: [...conversation, asked], stream: true, stream_options };
  const began = performance.now();
  let [tokens, limited] = [0, false];
  busy(new AbortController());
  try {
    const response = await call("v1/chat/completions", { body, signal: running.signal });
    for await (const event of events(response)) {
      const { delta, finish_reason } = event.choices[0] ?? {};
      following(() => {
        if (delta?.reasoning_content) thought.append(delta.reasoning_content);
        if (delta?.content) text.append(delta.content);
      });
      tokens = event.usage?.completion_tokens ?? tokens;
      limited ||= finish_reason === "length";
    }
    const took = `${count(tokens, "token")} in ${((performance.now() - began) / 1000).toFixed(1)} s`;
    following(() => foot.append(`${model} · ${took}${limited ? " · reached its limit" : ""}`));
  } catch (error) {
    const stopped = running.signal.aborted;
    foot.classList.toggle("error", !stopped);
    following(() => foot.append(stopped ? "Stopped." : error.message));
    if (!stopped && !text.textContent) message.value ||= content;
  }
  // Many chat templates refuse two user turns in a row, so an unanswered one is left out.
  if (text.textContent) conversation.push(asked, { role: "assistant", content: text.textContent });
  turn.classList.remove("writing");
  busy(null);
  if (byId("login").hidden) usage.refresh();
}

// Send stays in its place, so that it keeps the focus and a second click can't land on Stop.
function busy(controller) {
  running = controller;
  byId("send").ariaDisabled = String(Boolean(running));
  if (document.activeElement === byId("stop")) message.focus();
  byId("stop").hidden = !running;
}

// Keeps the end in view, unless the reader has scrolled up.
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = message.value.trim();
  if (!content || running) return;
  message.value = "";
  send(content);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
// A message that fails at once is put back, and the second half of a double-click would resend it.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
byId("stop").addEventListener("click", () => running?.abort());
byId("clear").addEventListener("click", clear);
