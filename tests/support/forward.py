"""The models' forward passes in numpy, from their published definitions. Shares no code with the
converter, so that it can judge it."""

import json
import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[np.float32])


class Weights:
    """A safetensors file, whose tensors are widened to F32 as they are asked for."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        raw = np.memmap(folder / "model.safetensors", np.uint8, "r")
        length = int(raw[:8].view("<u8")[0])
        self.table = json.loads(raw[8 : 8 + length].tobytes())
        self.data = np.asarray(raw[8 + length :])

    def __getitem__(self, name):
        entry = self.table[name]
        data = self.data[slice(*entry["data_offsets"])]
        if entry["dtype"] == "BF16":
            wide = np.zeros((len(data) // 2, 2), "<u2")
            wide[:, 1] = data.view("<u2")
            return wide.view("<f4").reshape(entry["shape"])
        return data.view({"F32": "<f4", "F16": "<f2"}[entry["dtype"]]).reshape(entry["shape"])


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _heads(x, size):
    return x.reshape(len(x), -1, size).transpose(1, 0, 2)


def _attend(q, k, v, mask=0):
    scores = q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[-1]) + mask
    return (np.exp(log_softmax(scores)) @ v).transpose(1, 0, 2).reshape(q.shape[1], -1)


def llama_logprobs(weights, ids):
    """The log-probability of every token that could follow `ids`."""
    config = weights.config
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    angles = np.outer(range(len(ids)), config["rope_theta"] ** (-np.arange(0, size, 2) / size))
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    causal = np.triu(np.full((len(ids), len(ids)), -1e30, np.float32), 1)

    def norm(x, name):
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / scale * weights[f"model.{name}.weight"]

    def linear(x, name):
        return x @ weights[f"model.{name}_proj.weight"].T

    def rotate(x):
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    table = weights["model.embed_tokens.weight"]
    x = table[ids].astype(np.float32)
    for layer in (f"layers.{n}" for n in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (_heads(linear(h, f"{layer}.self_attn.{part}"), size) for part in "qkv")
        seen = _attend(rotate(q), rotate(k).repeat(group, 0), v.repeat(group, 0), causal)
        x = x + linear(seen, f"{layer}.self_attn.o")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate")
        silu = gate * (1 + np.tanh(gate / 2)) / 2
        x = x + linear(silu * linear(h, f"{layer}.mlp.up"), f"{layer}.mlp.down")
    output = table if config["tie_word_embeddings"] else weights["lm_head.weight"]
    return log_softmax(output @ norm(x[-1], "norm"))


def bert_states(weights, ids, type_ids, prefix=""):
    config = weights.config
    size = config["hidden_size"] // config["num_attention_heads"]

    def linear(x, name):
        return x @ weights[f"{prefix}{name}.weight"].T + weights[f"{prefix}{name}.bias"]

    def norm(x, name):
        x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + config["layer_norm_eps"])
        name = f"{prefix}{name}.LayerNorm"
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    rows = {"word": ids, "position": list(range(len(ids))), "token_type": type_ids}
    x = sum(weights[f"{prefix}embeddings.{kind}_embeddings.weight"][rows[kind]] for kind in rows)
    x = norm(x, "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        parts = (linear(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
        seen = _attend(*(_heads(part, size) for part in parts))
        x = norm(x + linear(seen, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        h = linear(x, f"{layer}.intermediate.dense")
        gelu = h * (1 + _erf(h / math.sqrt(2))) / 2
        x = norm(x + linear(gelu, f"{layer}.output.dense"), f"{layer}.output")
    return x


def cross_encoder_score(weights, ids, type_ids):
    first = bert_states(weights, ids, type_ids, "bert.")[0]
    pooled = np.tanh(
        weights["bert.pooler.dense.weight"] @ first + weights["bert.pooler.dense.bias"]
    )
    return float((weights["classifier.weight"] @ pooled + weights["classifier.bias"])[0])
