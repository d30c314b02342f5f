"""Tiny checkpoints with random weights, laid out as transformers saves them."""

import json
from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np

MIXED_TEXT = [
    "Café naïve Über São Paulo, Ångström; İstanbul ŁÓDŹ straße Việt Nam",
    "東京は日本の首都です。北京欢迎你，カタカナ がぎぐ",
    "Привет, мир! Ёлка, йод, Україна. ΟΔΥΣΣΕΥΣ γειά σου",
    "مرحبا بالعالم، أهلا ١٢٣ שלום עולם",
    "कमल घर पर १२३",
    "hi 😀 👍🏽 🇫🇷 a😀b",
    "1234567 3.14159 1,000 ½ ² 2024-12-31",
    "a  b   c\t\td\n\n\ne \r\n f    12  3 \n 4   ",
    "it's I'M don't ’s $5 + a^b ~ `x` €5 © a_b …—",
    "def f(x):\n    return x**2  # unaffable\n",
    "a\u200bb\u00adc\u00a0d\u3000e ＡＢＣ ﬁ",
    "",
]
# Text whose letters carry separate marks, or fall apart into several letters.
MARKED_TEXT = [
    "안녕하세요 세계, 대한민국",
    "नमस्ते दुनिया, भारत की राजधानी",
    "বাংলা কোন தமிழ் மொழி สวัสดีครับ",
    "مَرْحَبًا שָׁלוֹם",
    "Cafe\u0301 nai\u0308ve ok ❤️",
]

_SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _SHOWN]
_LETTERS = {b: chr(b) for b in _SHOWN} | {b: chr(256 + n) for n, b in enumerate(_HIDDEN)}


def byte_level(use_regex=True, add_prefix_space=False):
    settings = {"add_prefix_space": add_prefix_space, "use_regex": use_regex}
    return {"type": "ByteLevel", "trim_offsets": True, **settings}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split_words(digits):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )  # fmt: skip
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return sequence({**split, "invert": False}, byte_level(use_regex=False))


def template(single, pair, ids):
    """A post-processor. Pieces are written as `A` or `[SEP]:1`."""

    def piece(text):
        name, _, kind = text.partition(":")
        role = "SpecialToken" if name in ids else "Sequence"
        return {role: {"id": name, "type_id": int(kind or 0)}}

    return {
        "type": "TemplateProcessing",
        "single": [piece(text) for text in single.split()],
        "pair": [piece(text) for text in pair.split()],
        "special_tokens": {t: {"id": t, "ids": [n], "tokens": [t]} for t, n in ids.items()},
    }


def added(number, content, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, "special": True, **plain, **flags}


@cache
def _merges():
    """Learnt with no splitting at all, so that a split in the wrong place changes the ids."""
    lines = [[_LETTERS[b] for b in text.encode()] for text in MIXED_TEXT + MARKED_TEXT]
    merges = []
    for _ in range(2):
        pairs = Counter(pair for line in lines for pair in pairwise(line))
        merges += [pair for pair, _ in pairs.most_common()]
        lines = [["".join(line[n : n + 2]) for n in range(0, len(line), 2)] for line in lines]
    return list(dict.fromkeys(merges))


class Checkpoint:
    """Change `files` (JSON or text by name) and `tensors`, then save."""

    def __init__(self, files, shapes):
        self.files = files
        random = np.random.default_rng(0)
        self.tensors = {
            name: random.normal(float(name.lower().endswith("norm.weight")), 0.2, shape)
            for name, shape in shapes.items()
        }
        self.config, self.tokenizer = files["config.json"], files["tokenizer.json"]

    def save(self, folder, dtype="F32", shards=1):
        files, names = dict(self.files), list(self.tensors)
        homes = {name: f"model-{n % shards + 1:05}.safetensors" for n, name in enumerate(names)}
        if shards == 1:
            homes = dict.fromkeys(names, "model.safetensors")
        else:
            files["model.safetensors.index.json"] = {"weight_map": homes}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            (folder / name).write_text(text, encoding="utf-8")
        for home in set(homes.values()):
            held = {name: self.tensors[name] for name in names if homes[name] == home}
            (folder / home).write_bytes(safetensors(held, dtype))
        return folder


def safetensors(tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        kind = "I8" if values.dtype == np.int8 else dtype
        if kind == "BF16":
            raw = values.astype("<f4").view("<u2")[..., 1::2].tobytes()
        else:
            raw = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[kind]).tobytes()
        extent = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": extent}
        data += raw
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def llama(tied=False, head=16, kv_heads=2):
    # No merge makes the last of these: only ignore_merges finds it.
    tokens = ["<s>", "</s>", *_LETTERS.values(), *map("".join, _merges()), "Ġunaffable"]
    vocab = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    size, width, inner, heads = len(vocab) + 16, 64, 96, 4
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500,
        "tie_word_embeddings": tied,
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [added(0, "<s>"), added(1, "</s>")],
        "pre_tokenizer": byte_level(),
        "decoder": byte_level(),
        "model": {"type": "BPE", "vocab": vocab, "merges": _merges()},
    }
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (heads * head, width),
        "self_attn.k_proj": (kv_heads * head, width),
        "self_attn.v_proj": (kv_heads * head, width),
        "self_attn.o_proj": (width, heads * head),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {f"model.layers.{n}.{k}.weight": v for n in range(2) for k, v in layer.items()}
    shapes |= {"model.embed_tokens.weight": (size, width), "model.norm.weight": (width,)}
    shapes |= {} if tied else {"lm_head.weight": (size, width)}
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    files = {"config.json": config, "tokenizer.json": tokenizer, "tokenizer_config.json": settings}
    return Checkpoint(files, shapes)


BERT_IDS = {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3}


def bert(reranker=False):
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = [*BERT_IDS, *letters, *(f"##{letter}" for letter in letters)]
    width, inner = 96, 128
    config = {
        "architectures": ["BertForSequenceClassification" if reranker else "BertModel"],
        "model_type": "bert",
        "vocab_size": len(tokens),
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "max_position_embeddings": 32,
        "layer_norm_eps": 1e-12,
        "id2label": {"0": "LABEL_0"},
    }
    flags = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [added(number, token) for token, number in BERT_IDS.items()],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": template("[CLS] A [SEP]", "[CLS] A [SEP] B:1 [SEP]:1", BERT_IDS),
        "model": {
            "type": "WordPiece",
            "vocab": {token: number for number, token in enumerate(tokens)},
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    square, vector = (width, width), (width,)
    layer = {f"attention.self.{part}": square for part in ("query", "key", "value")}
    layer |= {"attention.output.dense": square, "attention.output.LayerNorm": vector}
    layer |= {"intermediate.dense": (inner, width), "output.dense": (width, inner)}
    affine = {f"encoder.layer.0.{name}": shape for name, shape in layer.items()}
    affine |= {"encoder.layer.0.output.LayerNorm": vector, "embeddings.LayerNorm": vector}
    affine |= {"pooler.dense": square}
    shapes = {f"{name}.weight": shape for name, shape in affine.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in affine.items()}
    for kind, rows in (("word", len(tokens)), ("position", 32), ("token_type", 2)):
        shapes[f"embeddings.{kind}_embeddings.weight"] = (rows, width)
    files = {"config.json": config, "tokenizer.json": tokenizer, "tokenizer_config.json": {}}
    if reranker:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        return Checkpoint(
            files, shapes | {"classifier.weight": (1, width), "classifier.bias": (1,)}
        )
    files["modules.json"] = [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    ]
    files["1_Pooling/config.json"] = {"pooling_mode_mean_tokens": True}
    return Checkpoint(files, shapes)
