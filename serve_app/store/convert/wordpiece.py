"""BERT's uncased WordPiece tokenizer."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt

from serve_app.store.convert.errors import quoted, unsupported
from serve_app.store.convert.json_files import JsonFields, optional, parsed, required
from serve_app.store.convert.spec import Metadata
from serve_app.store.convert.vocabulary import (
    CONTROL,
    NORMAL,
    TokenizerConfig,
    TokenizerFile,
    Vocabulary,
)


class _WordPieceModel(JsonFields):
    vocab: dict[str, NonNegativeInt]
    unk_token: str
    continuing_subword_prefix: Literal["##"]


class _Normalizer(JsonFields):
    type: Literal["BertNormalizer"]
    lowercase: bool = True
    strip_accents: bool | None = None
    clean_text: Literal[True] = True
    handle_chinese_chars: Literal[True] = True


def wordpiece_metadata(folder: Path, size: int) -> Metadata:
    file = required(TokenizerFile, folder, "tokenizer.json")
    if (kind := file.model.get("type", "WordPiece")) != "WordPiece":
        raise unsupported(f"its tokenizer is {quoted(kind)}; a BERT's must be WordPiece")
    if file.pre_tokenizer != {"type": "BertPreTokenizer"}:
        raise unsupported(f"its pre-tokenizer is {quoted(file.pre_tokenizer)}, not BERT's")
    model = parsed(_WordPieceModel, file.model, "tokenizer.json")
    normalizer = parsed(_Normalizer, file.normalizer or {}, "the normalizer of tokenizer.json")
    vocabulary = Vocabulary(folder, file, model.vocab, size)
    # Only some llama.cpp builds can keep case and accents. The others silently drop them.
    if False in (normalizer.lowercase, vocabulary.config.do_lower_case):
        raise unsupported("its tokenizer keeps capitals, which llama.cpp may turn to lower case")
    if False in (normalizer.strip_accents, vocabulary.config.strip_accents):
        raise unsupported("its tokenizer keeps accents, which llama.cpp may strip")
    for token in vocabulary.added.values():
        if token.single_word or (token.normalized and not token.special):
            raise unsupported(f"llama.cpp would miss its added word {quoted(token.content)}")

    match file.token_layout():
        case [int(start), None, int(end)] if model.unk_token in vocabulary.ids:
            roles = {"bos": start, "eos": end, "seperator": end}
        case _:
            raise unsupported("its tokenizer does not use [CLS], [SEP] and [UNK] as BERT's does")
    roles["unknown"] = vocabulary.ids[model.unk_token]
    entries = vocabulary.metadata(
        {**roles, "padding": vocabulary.special("pad"), "mask": vocabulary.special("mask")}
    )
    types = [CONTROL if n in roles.values() else kind for n, kind in enumerate(vocabulary.types)]
    return entries | {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": list(map(_spelling, vocabulary.tokens, types)),
        "tokenizer.ggml.token_type": types,
        # llama-server builds a pair as BOS query EOS SEP document EOS. BERT's has one separator.
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_eos_token": True,
        "tokenizer.ggml.add_sep_token": False,
    }


def pair_separator(folder: Path) -> int | None:
    """The token after which a pair's tokens are of type 1, or None if all are of type 0."""
    file = required(TokenizerFile, folder, "tokenizer.json")
    inputs = optional(TokenizerConfig, folder, "tokenizer_config.json").model_input_names
    separator = file.token_layout()[-1] if inputs is None or "token_type_ids" in inputs else None
    processor = file.post_processor
    if processor and processor.type == "BertProcessing":
        return separator
    if processor and processor.type == "TemplateProcessing":
        single = [piece.id for item in processor.single for piece in item.values()]
        pair = [piece for item in processor.pair for piece in item.values()]
        if [piece.id for piece in pair] == [*single, "B", single[-1]]:
            match [piece.type_id for piece in pair]:
                case [0, 0, 0, 1, 1]:
                    return separator
                case [0, 0, 0, 0, 0]:
                    return None
    raise unsupported("its tokenizer does not join a pair as [CLS] query [SEP] document [SEP]")


def _spelling(token: str, kind: int) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that begin one."""
    if kind != NORMAL:
        return token
    return token[2:] if token.startswith("##") and len(token) > 2 else f"▁{token}"
