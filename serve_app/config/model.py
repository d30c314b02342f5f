"""The `args` of a model application."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from serve_app.config.settings import Settings
from serve_app.config.units import Count, Names, Number, Size, Text, Texts, Tokens, Words

Task = Literal["generate", "embed", "rerank"]
Profile = Literal["low_latency", "balanced", "throughput"]
DEFAULT_CONTEXT = 4096


class Staging(Settings):
    dir: Text
    """A folder on node-local disk that holds copies of models."""
    max_size: Size = 100 * 2**30
    """Beyond this, the least recently used models that are not in use are removed."""


class KvStore(Settings):
    dir: Text
    """A folder, shared or local, that holds saved prompt caches."""
    max_size: Size = 10 * 2**30
    """Beyond this, the least recently used entries are removed."""
    max_age_s: Number = Field(default=7 * 86400, gt=0)
    """Entries unused for this long are removed."""
    min_tokens: Tokens = Field(default=256, ge=1)
    """Shorter conversations are not saved."""


class ModelConfig(Settings):
    source: Text
    """A GGUF file or folder, a Hub repository (`org/repo[:QUANT]`), a URL or `ollama://NAME`."""
    revision: Text | None = None
    """The Hub branch, tag or commit."""
    aliases: Names = ()
    """More names for this model."""
    task: Task | None = None
    """What the model does. By default the file says."""
    truncate: bool = False
    """Cut embedding inputs and rerank documents that are too long, in place of a 400."""
    context: Annotated[Tokens, Field(ge=16)] | Literal["auto"] | None = None
    """Tokens per request, whatever `slots` is; at least 16. `auto` takes [the most that
    fits](sizing.md#context-auto). By default 4096, or the trained length if less."""
    total_context: Tokens | None = Field(default=None, ge=0)
    """In place of `context`: llama-server's own `--ctx-size`, for all slots. 0 lets it choose."""
    slots: Count = Field(default=4, ge=1, le=256)
    """Requests that one replica generates at once. If unset, `context: auto` may lower it."""
    cpus: Number = Field(default=1, gt=0)
    """CPUs per replica, which also set the engine's threads."""
    gpus: Number = Field(default=0, ge=0)
    """GPUs per replica: a fraction of one, or a whole number."""
    autoscaling: dict[str, Any] = Field(default_factory=dict)
    """Serve's own `autoscaling_config` fields, over Drover's defaults."""
    engine_args: Words = ()
    """More llama-server arguments, as a list or a shell-style string."""
    profile: Profile = "balanced"
    """A preset of engine settings, chiefly the [batch size](sharing.md#gaps-in-streams)."""
    warmup: Texts = ()
    """System prompts that each new replica runs, and so caches, before it takes traffic."""
    default_max_tokens: Tokens | None = Field(default=None, ge=1)
    """The limit for requests that set none. By default only `context` bounds them."""
    max_queued: Count = Field(default=256, ge=0)
    """Requests that may wait for a slot. More get a 429."""
    queue_timeout_s: Number = Field(default=300, gt=0)
    """How long a request may wait for a slot, a start from zero included, before a 503."""
    load_timeout_s: Number = Field(default=1800, gt=0)
    """How long the engine may take to load the model."""
    stall_timeout_s: Number = Field(default=120, gt=0)
    """An engine that has work and makes no progress for this long is replaced."""
    drain_timeout_s: Number = Field(default=600, ge=0)
    """How long running requests may take to finish when their replica stops."""
    sleep_after_s: Number | None = Field(default=None, gt=0)
    """Stop the engine after this long without a request. The replica stays and wakes quickly."""
    switch_after_s: Number = Field(default=20, ge=0)
    """How long this model waits for room before a busy model drains for it."""
    prompt_cache: Size = 512 * 2**20
    """The most memory that the engine's own cache of idle prompts may take. 0 turns it off.
    Unless it is set, it grows to hold one full conversation where memory allows."""
    kv_store: KvStore | None = None
    """A folder for prompt caches that outlive replicas. It stores conversations."""
    staging: Staging | None = None
    """A node-local folder to copy the model to before loading it."""
    mmproj: Text | Literal[False] | None = None
    """The multimodal projector. By default the one beside the weights; `false` for none."""
    draft: Text | None = None
    """A draft model for speculative decoding."""
    lora: Texts = ()
    """LoRA adapters."""
    chat_template: Text | None = None
    """A Jinja template, the path of one, or the name of one built into llama.cpp."""
    node_labels: dict[str, Text] = Field(default_factory=dict)
    """Run only on nodes with these Ray labels."""
    accelerator_type: Text | None = None
    """Run only on nodes with this accelerator, in Ray's spelling, such as `L4`."""
    nodes: Count = Field(default=1, ge=1)
    """Nodes that one replica's layers are divided between. `cpus` and `gpus` count for each."""
    trusted_network: bool = Field(default=False, validate_default=True)
    """Needed for `nodes` above 1: whoever can reach those nodes may be given control of them."""

    @property
    def elastic(self) -> bool:
        """Whether load may start a replica."""
        given = self.autoscaling
        return str(given.get("min_replicas", 1)) != str(given.get("max_replicas"))

    @property
    def single(self) -> bool:
        """Whether it never has more than one replica."""
        return str(self.autoscaling.get("max_replicas")) == "1"

    @property
    def min_replicas(self) -> int:
        return int(self.autoscaling.get("min_replicas", 1))

    @property
    def fixed_context(self) -> int | None:
        return None if self.context == "auto" else self.context

    @property
    def slots_may_fall(self) -> bool:
        return self.context == "auto" and "slots" not in self.model_fields_set

    @property
    def speculates(self) -> bool:
        words = " ".join(self.engine_args).replace("=", " ").replace("_", "-").split()
        kinds = [value for flag, value in pairwise(words) if flag == "--spec-type"]
        return bool(self.draft) or any(kind != "none" for kind in kinds)

    def kv_tokens(self, context: int) -> int:
        """Tokens in the KV cache of all slots. Where the engine chooses, the least it would."""
        return context * self.slots if self.total_context is None else self.total_context or context

    @field_validator("context", mode="before")
    @classmethod
    def _auto_or_tokens(cls, value: object) -> object:
        if isinstance(value, str) and not any(map(str.isdigit, value)):
            if value.strip().lower() != "auto":
                raise ValueError("write `auto`, or a number of tokens such as 8192 or 32k")
            return "auto"
        return value

    @field_validator("total_context")
    @classmethod
    def _one_context(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and info.data.get("context"):
            raise ValueError("set this or `context`, not both")
        return value

    @field_validator("kv_store", "staging", mode="before")
    @classmethod
    def _folder_shorthand(cls, value: object) -> object:
        return {"dir": value} if isinstance(value, str) else value

    @field_validator("mmproj", mode="before")
    @classmethod
    def _no_switch(cls, value: object) -> object:
        if value is True:
            raise ValueError("name a projector, or remove this to use the one beside the weights")
        return value

    @field_validator("nodes")
    @classmethod
    def _few_enough_devices(cls, value: int, info: ValidationInfo) -> int:
        if value > 1 and value * max(1, info.data.get("gpus", 0)) > 15:
            raise ValueError("llama.cpp divides a model between at most 15 nodes, or 15 GPUs")
        return value

    @field_validator("trusted_network")
    @classmethod
    def _acknowledged(cls, value: bool, info: ValidationInfo) -> bool:
        if info.data.get("nodes", 1) > 1 and not value:
            raise ValueError(
                "`nodes` above 1 uses llama.cpp's RPC protocol, which has no authentication or "
                "encryption, so anyone who can reach the nodes can run code on them; set "
                "`trusted_network: true` only if that is acceptable"
            )
        return value

    @field_validator("gpus")
    @classmethod
    def _whole_above_one(cls, value: float) -> float:
        if value > 1 and not float(value).is_integer():
            raise ValueError("Ray grants a fraction of one GPU or a whole number of them")
        return value
