"""How llama-server writes a generation, on each of its routes."""

import json
import os
import time


def timings(prompt, cached, predicted, prompt_s=0, prompt_tps=1e4, predicted_s=0):
    read = {"cache_n": cached, "prompt_n": prompt - cached, "prompt_ms": 1000 * prompt_s}
    written = {"predicted_n": predicted, "predicted_ms": 1000 * predicted_s}
    return read | {"prompt_per_second": min(prompt_tps, 1e4)} | written


def event(value):
    return b"data: %s\n\n" % json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


class Wire:
    def __init__(self, path, request, name, pad=0):
        self.chat, self.native = path.endswith("/chat/completions"), not path.startswith("/v1/")
        self.request, self.stream = request, bool(request.get("stream"))
        self.name, self.pad, self.id = name, pad, f"chatcmpl-{os.urandom(8).hex()}"

    def opening(self):
        role = {"role": "assistant", "content": None}
        return [event(self._body(self._choice(role)))] if self.chat else []

    def progress(self, total, cached, processed):
        read = {"prompt_progress": {"total": total, "cache": cached, "processed": processed}}
        return event(self._body(self._choice({}), timings(processed, cached, 0), False) | read)

    def token(self, field, value, times=None):
        """With `times`, it also has the timings and scores that the request asks for."""
        choice, asked = self._choice({field: value}), self.request.get if times else {}.get
        if field != "tool_calls" and (asked("n_probs") or asked("logprobs")):
            score = {"id": 1, "token": value, "bytes": list(value.encode()), "logprob": -0.5}
            choice["logprobs"] = {"content": [score | {"top_logprobs": [score]}]}
        return event(self._body(choice, times, timed=asked("timings_per_token")))

    def ending(self, finish, times):
        last, done = self._choice({}, finish), [] if self.native else [b"data: [DONE]\n\n"]
        if self.chat and (self.request.get("stream_options") or {}).get("include_usage"):
            return [event(self._body(last)), event(self._body(None, times, usage=True)), *done]
        return [event(self._body(last, times, usage=not self.chat)), *done]

    def whole(self, message, finish, times):
        choice = self._choice(message, finish)
        if self.chat:
            choice["message"] = {"role": "assistant"} | choice.pop("delta")
        return self._body(choice, times, usage=True)

    def _choice(self, delta, finish=None):
        plain = {"text": delta.get("content", ""), "logprobs": None}
        return {"index": 0, "finish_reason": finish} | ({"delta": delta} if self.chat else plain)

    def _body(self, choice, times=None, timed=True, usage=False):
        more = {"timings": times} if times and timed else {}
        prompt = count = 0
        if times:
            prompt, count = times["cache_n"] + times["prompt_n"], times["predicted_n"]
        if self.native:
            finish = {"stop": "eos", "length": "limit"}.get(choice["finish_reason"])
            more |= {"tokens_predicted": count, "tokens_evaluated": prompt}
            more |= {"model": self.name, "stop_type": finish} if finish else {}
            more |= {"completion_probabilities": s["content"]} if (s := choice["logprobs"]) else {}
            return {"index": 0, "content": choice["text"], "stop": bool(finish)} | more
        if usage:
            used = {"prompt_tokens": prompt, "completion_tokens": count}
            cached = {"prompt_tokens_details": {"cached_tokens": times["cache_n"]}}
            more = {"usage": used | {"total_tokens": prompt + count} | cached} | more
        kind = "chat.completion" + (".chunk" if self.stream else "")
        return {
            "choices": [choice] if choice else [],
            "created": int(time.time()),
            "id": self.id,
            "model": self.name,
            "system_fingerprint": "fake" + "-" * self.pad,
            "object": kind if self.chat else "text_completion",
        } | more
