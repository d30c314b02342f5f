"""Parses a llama-server command line, so that its options can become Drover's config keys."""

import re
import shlex
from collections.abc import Sequence

from serve_app.config.variables import Variables, whole_number
from serve_app.engine.options.user_args import Option, check_engine_args, split_options
from serve_app.errors import ConfigError

NAME = "LLAMA_SERVER_CMD_ARGS"

# Each option's usual name, and then its other spellings, past and present.
_SPELLINGS = (
    "--model -m",
    "--model-url -mu",
    "--hf-repo -hf -hfr",
    "--hf-file -hff",
    "--hf-token -hft",
    "--alias -a",
    "--parallel -np",
    "--ctx-size -c",
    "--kv-unified -kvu",
    "--no-kv-unified -no-kvu",
    "--cache-ram -cram",
    "--embeddings --embedding",
    "--reranking --rerank",
    "--mmproj -mm",
    "--mmproj-url -mmu",
    "--no-mmproj --no-mmproj-auto",
    "--model-draft -md --spec-draft-model",
    "--hf-repo-draft -hfd -hfrd --spec-draft-hf",
    "--spec-draft-n-max --draft --draft-n --draft-max",
    "--spec-draft-n-min --draft-min --draft-n-min",
    "--n-gpu-layers -ngl --gpu-layers",
    "--device -dev",
    "--threads -t",
    "--threads-batch -tb",
)
_USUAL = {form: forms.split()[0] for forms in _SPELLINGS for form in forms.split()}
# llama-server's own variables for the options that Drover takes over. The engine reads the rest.
_VARIABLES = {
    "LLAMA_ARG_MODEL": "--model",
    "LLAMA_ARG_MODEL_URL": "--model-url",
    "LLAMA_ARG_HF_REPO": "--hf-repo",
    "LLAMA_ARG_HF_FILE": "--hf-file",
    "LLAMA_ARG_ALIAS": "--alias",
    "LLAMA_ARG_CTX_SIZE": "--ctx-size",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_N_GPU_LAYERS": "--n-gpu-layers",
    "LLAMA_ARG_THREADS": "--threads",
    "LLAMA_ARG_MMPROJ": "--mmproj",
    "LLAMA_ARG_CHAT_TEMPLATE": "--chat-template",
    "LLAMA_ARG_CHAT_TEMPLATE_FILE": "--chat-template-file",
    "LLAMA_ARG_API_KEY_FILE": "--api-key-file",
    "LLAMA_API_KEY": "--api-key",
}
_QUOTED_OR_JSON = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|(?<![^\s=])(\{.*?\})(?!\S)""", re.DOTALL)


class CommandLine:
    """Reading an option removes it, and `rest` gives the others. Errors never quote a secret."""

    def __init__(self, variables: Variables, defaults: Sequence[Option] = ()) -> None:
        try:
            given = split_options(_words(variables.text(NAME)))
        except ConfigError as error:
            raise _renamed(error) from None
        given = [(_USUAL.get(flag, flag), *values) for flag, *values in given]
        self._origins = {option[0]: f"{NAME}: {option[0]}" for option in given}
        for name, flag in _VARIABLES.items():
            if name in variables and flag not in self._origins:
                given.append((flag, variables.text(name)))
                self._origins[flag] = name
        self._options = [*(o for o in defaults if o[0] not in self._origins), *given]

    def origin(self, flag: str) -> str:
        return self._origins.get(flag, flag)

    def switch(self, flag: str) -> bool:
        """Takes the option out, and says whether it was there."""
        found = any(option[0] == flag for option in self._options)
        self._options = [option for option in self._options if option[0] != flag]
        return found

    def values(self, flag: str) -> list[str]:
        """Takes the option out, and gives its value each time that it was there."""
        found = [option[1:] for option in self._options if option[0] == flag]
        if any(len(values) != 1 for values in found):
            raise ConfigError(
                f"{self.origin(flag)} takes one value; put one that has spaces in quotes, and "
                f"write {flag}=VALUE for one that starts with a dash"
            )
        self.switch(flag)
        return [values[0] for values in found]

    def value(self, flag: str) -> str:
        return "".join(self.values(flag)[-1:])

    def number(self, flag: str, low: int, high: int = 2**31 - 1) -> int | None:
        text = self.value(flag)
        return whole_number(self.origin(flag), text, low, high) if text else None

    def add(self, *option: str) -> None:
        self._options.append(option)

    def rest(self) -> list[str]:
        words = [word for option in self._options for word in option]
        try:
            check_engine_args(words)
        except ConfigError as error:
            raise _renamed(error) from None
        return words


def _words(text: str) -> list[str]:
    # Single-container workers split on spaces alone, so users write JSON values unquoted.
    text = _QUOTED_OR_JSON.sub(lambda m: shlex.quote(m[1]) if m[1] else m[0], text)
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        raise ConfigError(f"{NAME}: {str(error).lower()}") from None


def _renamed(error: ConfigError) -> ConfigError:
    return ConfigError(error.message.replace("engine_args", NAME, 1))
