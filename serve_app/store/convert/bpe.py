"""Byte-level BPE tokenizers, for the splitting rules that llama.cpp reproduces."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from serve_app.store.convert.errors import quoted, unsupported
from serve_app.store.convert.json_files import JsonFields, optional, parsed, required
from serve_app.store.convert.spec import Metadata
from serve_app.store.convert.vocabulary import Step, TokenizerFile, Vocabulary, chat_templates


def _words(digits: str) -> tuple[object, ...]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return ("Split", {"Regex": pattern}, "Isolated", False)


_GPT2_WORDS = ("ByteLevel", False, True)
_BYTES = ("ByteLevel", False, False)

# Each row: llama.cpp's name, the pre-tokenizer's steps, and the value of `ignore_merges`.
_PRE_TOKENIZERS = (
    ("gpt-2", [_GPT2_WORDS], False),
    ("smollm", [("Digits", True), _GPT2_WORDS], False),
    ("llama-bpe", [_words(r"\p{N}{1,3}"), _BYTES], True),
    ("smaug-bpe", [_words(r"\p{N}{1,3}"), _BYTES], False),
    ("qwen2", [_words(r"\p{N}"), _BYTES], False),
)

_FILL_IN_THE_MIDDLE = {
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>"),
}

# llama.cpp stops at these whatever the file says.
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")


class _BpeModel(JsonFields):
    vocab: dict[str, NonNegativeInt]
    merges: list[str] | list[tuple[str, str]]
    ignore_merges: bool = False
    dropout: Literal[0] | None = None
    continuing_subword_prefix: Literal[""] | None = None
    end_of_word_suffix: Literal[""] | None = None


class _TokenIds(JsonFields):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def stops(self) -> list[int]:
        ids = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        return [number for number in ids if number is not None and number >= 0]


def bpe_metadata(folder: Path, size: int) -> Metadata:
    if not (folder / "tokenizer.json").exists():
        raise unsupported("it has no tokenizer.json (a SentencePiece tokenizer does not convert)")
    file = required(TokenizerFile, folder, "tokenizer.json")
    kind = "SentencePiece" if file.model.get("byte_fallback") else file.model.get("type", "BPE")
    if kind != "BPE":
        raise unsupported(f"its tokenizer is {quoted(kind)}; a Llama's must be byte-level BPE")
    if file.normalizer not in (None, {"type": "Sequence", "normalizers": []}):
        raise unsupported(f"its tokenizer rewrites text first, with {quoted(file.normalizer)}")
    model = parsed(_BpeModel, file.model, "tokenizer.json")
    if not model.merges:
        raise unsupported("its tokenizer has no merges")
    pre_tokenizer = _pre_tokenizer(file.pre_tokenizer, model.ignore_merges)
    vocabulary = Vocabulary(folder, file, model.vocab, size)
    if vocabulary.config.add_prefix_space:
        raise unsupported("tokenizer_config.json sets add_prefix_space")
    for token in vocabulary.added.values():
        if token.lstrip or token.rstrip or token.single_word:
            raise unsupported(
                f"its token {quoted(token.content)} depends on the spaces around it "
                "(lstrip, rstrip or single_word)"
            )
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in model.merges],
        **_special_tokens(folder, file, vocabulary),
        **chat_templates(folder, vocabulary.config),
    }


def _pre_tokenizer(step: Step | None, ignore_merges: bool) -> str:
    steps = _steps(step)
    for name, known, skips_merges in _PRE_TOKENIZERS:
        if (steps, ignore_merges) == (known, skips_merges):
            return name
    detail = " with ignore_merges" if ignore_merges else ""
    raise unsupported(f"its pre-tokenizer{detail} is not one that Drover knows: {quoted(steps)}")


def _steps(step: object) -> list[tuple[object, ...]]:
    """A pre-tokenizer's steps, each cut down to the settings that change its result."""
    match step:
        case {"type": "Sequence", "pretokenizers": [*inner]}:
            return [found for each in inner for found in _steps(each)]
        case {"type": "ByteLevel", **rest}:
            return [("ByteLevel", rest.get("add_prefix_space", True), rest.get("use_regex", True))]
        case {"type": "Digits", "individual_digits": individual}:
            return [("Digits", individual)]
        case {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}:
            return [("Split", pattern, behavior, invert)]
    return [(step,)]


def _special_tokens(folder: Path, file: TokenizerFile, vocabulary: Vocabulary) -> Metadata:
    config = required(_TokenIds, folder, "config.json")
    generation = optional(_TokenIds, folder, "generation_config.json")
    before, after = _surrounding_tokens(file)
    bos = _first(before, vocabulary.special("bos"), config.bos_token_id)
    eos = _first(after, vocabulary.special("eos"), *generation.stops, *config.stops)
    if eos is None:
        raise unsupported("it names no end-of-text token")
    add_bos, add_eos = vocabulary.config.add_bos_token, vocabulary.config.add_eos_token
    if add_bos and bos is None:
        raise unsupported("tokenizer_config.json sets add_bos_token but names no such token")

    added = {token.content: number for number, token in vocabulary.added.items()}
    roles = {
        # With no id given, llama.cpp would take token 11 for the start token.
        "bos": eos if bos is None else bos,
        "eos": eos,
        **_further_stops(vocabulary, eos, generation.stops or config.stops),
        "unknown": vocabulary.special("unk"),
        "padding": vocabulary.special("pad"),
        **{role: _first(*map(added.get, names)) for role, names in _FILL_IN_THE_MIDDLE.items()},
    }
    return vocabulary.metadata(roles) | {
        "tokenizer.ggml.add_bos_token": before is not None if add_bos is None else add_bos,
        "tokenizer.ggml.add_eos_token": after is not None if add_eos is None else add_eos,
    }


def _surrounding_tokens(file: TokenizerFile) -> tuple[int | None, int | None]:
    """The token that the tokenizer puts before a text, and the one that it puts after."""
    match file.token_layout():
        case [None]:
            return None, None
        case [int(before), None]:
            return before, None
        case [None, int(after)]:
            return None, after
        case [int(before), None, int(after)]:
            return before, after
    raise unsupported("its tokenizer puts more than one token before or after a text")


def _further_stops(vocabulary: Vocabulary, eos: int, stops: list[int]) -> dict[str, int]:
    """Assign the stop tokens other than `eos` to GGUF's end-of-turn and end-of-message keys."""
    known = {vocabulary.ids.get(token) for token in _KNOWN_ENDS}
    others = sorted(set(stops) - {eos}, key=lambda number: (number in known, number))
    if len(set(others) - known) > 2:
        raise unsupported(f"it has more end-of-reply tokens than a GGUF can name: {quoted(stops)}")
    return dict(zip(("eot", "eom"), others, strict=False))


def _first(*ids: int | None) -> int | None:
    return next((number for number in ids if number is not None and number >= 0), None)
