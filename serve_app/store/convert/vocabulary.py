"""What both kinds of tokenizer share: tokenizer.json, the token table and the chat templates."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt

from serve_app.store.convert.errors import quoted, unsupported
from serve_app.store.convert.json_files import JsonFields, optional, text
from serve_app.store.convert.spec import Metadata

# GGUF's token types.
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5

Step = dict[str, Any]
TokenText = Annotated[
    str | None, BeforeValidator(lambda v: v.get("content") if isinstance(v, dict) else v)
]


class AddedToken(JsonFields):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class NumberedToken(AddedToken):
    id: NonNegativeInt


class Piece(JsonFields):
    id: str
    type_id: int = 0


class SpecialIds(JsonFields):
    ids: list[NonNegativeInt]


class PostProcessor(JsonFields):
    type: str
    processors: tuple["PostProcessor", ...] = ()
    single: tuple[dict[str, Piece], ...] = ()
    pair: tuple[dict[str, Piece], ...] = ()
    special_tokens: dict[str, SpecialIds] = Field(default_factory=dict)
    cls: tuple[str, NonNegativeInt] | None = None
    sep: tuple[str, NonNegativeInt] | None = None

    def token_layout(self) -> list[int | None]:
        """The ids of the special tokens around a text. None marks the place of the text."""
        if self.type == "ByteLevel":
            return [None]
        if self.type == "BertProcessing" and self.cls and self.sep:
            return [self.cls[1], None, self.sep[1]]
        if self.type == "Sequence":
            layouts = [ids for step in self.processors if (ids := step.token_layout()) != [None]]
            if len(layouts) <= 1:
                return layouts[0] if layouts else [None]
        if self.type == "TemplateProcessing":
            return [token for item in self.single for token in self._ids(item)]
        raise unsupported(f"its tokenizer's post-processor is {quoted(self.type)}")

    def _ids(self, item: dict[str, Piece]) -> list[int | None]:
        if "SpecialToken" not in item:
            return [None]
        name = item["SpecialToken"].id
        if name not in self.special_tokens:
            raise unsupported(f"its tokenizer adds {quoted(name)}, which it does not define")
        return [*self.special_tokens[name].ids]


class TokenizerFile(JsonFields):
    model: Step
    added_tokens: tuple[NumberedToken, ...] = ()
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: PostProcessor | None = None

    def token_layout(self) -> list[int | None]:
        return self.post_processor.token_layout() if self.post_processor else [None]


class SpecialTokens(JsonFields):
    bos_token: TokenText = None
    eos_token: TokenText = None
    unk_token: TokenText = None
    pad_token: TokenText = None
    mask_token: TokenText = None


class NamedTemplate(JsonFields):
    name: str
    template: str


class TokenizerConfig(SpecialTokens):
    added_tokens_decoder: dict[NonNegativeInt, AddedToken] = Field(default_factory=dict)
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    model_input_names: list[str] | None = None
    chat_template: str | list[NamedTemplate] | None = None


class Vocabulary:
    """Every token by id, padded to the number of rows in the model's embedding table."""

    def __init__(
        self, folder: Path, file: TokenizerFile, learned: dict[str, int], size: int
    ) -> None:
        self.config = optional(TokenizerConfig, folder, "tokenizer_config.json")
        self._special = optional(SpecialTokens, folder, "special_tokens_map.json")
        self.added: dict[int, AddedToken] = {token.id: token for token in file.added_tokens}
        self.added |= self.config.added_tokens_decoder
        self.ids = learned | {token.content: number for number, token in self.added.items()}
        self.tokens = [f"[PAD{number}]" for number in range(size)]
        self.types = [UNUSED] * size
        for token, number in self.ids.items():
            if number >= size:
                raise unsupported(
                    f"its tokenizer gives {quoted(token)} the id {number}, "
                    f"but the model has only {size} tokens"
                )
            if self.types[number] != UNUSED:
                raise unsupported(f"its tokenizer gives the id {number} to two tokens")
            self.tokens[number] = token
            self.types[number] = NORMAL
        for number, added in self.added.items():
            self.types[number] = CONTROL if added.special else USER_DEFINED

    def special(self, role: str) -> int | None:
        """The id of the token that the tokenizer's settings name as "bos", "eos" and so on."""
        key = f"{role}_token"
        return self.ids.get(getattr(self.config, key) or getattr(self._special, key) or "")

    def metadata(self, roles: dict[str, int | None]) -> Metadata:
        """The token table, with the ids of the tokens that have a role, by GGUF's names."""
        entries: Metadata = {
            "tokenizer.ggml.tokens": self.tokens,
            "tokenizer.ggml.token_type": self.types,
        }
        for role, number in roles.items():
            if number is None:
                continue
            if number >= len(self.tokens):
                raise unsupported(f"its {role} token, {number}, is not in its vocabulary")
            entries[f"tokenizer.ggml.{role}_token_id"] = number
        return entries


def chat_templates(folder: Path, config: TokenizerConfig) -> Metadata:
    """As in transformers, template files take the place of the setting."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    setting = config.chat_template or (
        optional(TokenizerConfig, folder, "chat_template.json").chat_template
    )
    if isinstance(setting, str):
        templates = {"default": setting}
    else:
        templates = {choice.name: choice.template for choice in setting or []}
    templates |= {name: text(folder, str(path.relative_to(folder))) for name, path in files.items()}

    entries: Metadata = {}
    if default := templates.pop("default", ""):
        entries["tokenizer.chat_template"] = default
    if names := sorted(name for name, template in templates.items() if template):
        entries["tokenizer.chat_templates"] = names
    return entries | {f"tokenizer.chat_template.{name}": templates[name] for name in names}
