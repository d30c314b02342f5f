"""What a `source` means. Nothing here touches a disk or the network."""

import re
from dataclasses import dataclass, field, replace
from urllib.parse import SplitResult, unquote, urlsplit, urlunsplit

from serve_app.config.paths import SCHEME, redacted
from serve_app.errors import ConfigError

_FORMS = (
    "write org/repo, org/repo:QUANT, org/repo/path/file.gguf, a path that starts with /, ~ or ./, "
    "an https://, s3:// or gs:// URL, or ollama://NAME:TAG for a model that Ollama has"
)
_LONGEST = 16384  # characters; a signed URL has a few thousand
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "https"}
_NAME = re.compile(r"\w([\w.-]{0,94}\w)?", re.ASCII)
_TAGGED = re.compile(r"(.+):([\w.-]+)", re.ASCII)
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".onnx")
_OLLAMA = "ollama://"
_OLLAMA_HOST, _OLLAMA_NAMESPACE = "registry.ollama.ai", "library"
_OLLAMA_NAME = re.compile(
    r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII
)


@dataclass(frozen=True)
class LocalSource:
    path: str
    tag: str | None = None

    def __str__(self) -> str:
        return self.path + (f":{self.tag}" if self.tag else "")


@dataclass(frozen=True)
class HubSource:
    repo: str
    path: str = ""
    """A file or a sub-folder in the repository."""
    tag: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, (self.repo, self.path))) + (f":{self.tag}" if self.tag else "")


@dataclass(frozen=True)
class RemoteSource:
    url: str = field(repr=False)
    tag: str | None = None

    def __str__(self) -> str:
        return redacted(self.url) + (f":{self.tag}" if self.tag else "")


@dataclass(frozen=True)
class OllamaSource:
    host: str
    namespace: str
    model: str
    tag: str

    @property
    def parts(self) -> tuple[str, ...]:
        return self.host, self.namespace, self.model, self.tag

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        path = [self.host, self.namespace, self.model]
        if self.host.lower() == _OLLAMA_HOST:
            path = path[2:] if self.namespace.lower() == _OLLAMA_NAMESPACE else path[1:]
        return f"{'/'.join(path)}:{self.tag}"

    def __str__(self) -> str:
        return _OLLAMA + self.name


Source = LocalSource | HubSource | RemoteSource | OllamaSource


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parse_source(text: str, revision: str | None = None) -> Source:
    if len(text) + len(revision or "") > _LONGEST:
        raise ConfigError(f"a source and its revision may have {_LONGEST:,} characters; {_FORMS}")
    source = _parse(text.strip())
    if revision is not None:
        if not isinstance(source, HubSource):
            raise ConfigError(f"`revision` applies only to Hub repositories, not to {source}")
        if source.revision not in (None, "main", revision):
            raise ConfigError(
                f"the URL of {source} names revision {source.revision}, but `revision` is "
                f"{revision}; keep one of them"
            )
        source = replace(source, revision=revision)
    if isinstance(source, HubSource) and source.revision is not None:
        parts = source.revision.split("/")
        if not all(map(_is_plain, parts)) or re.search(r"[\s:?*]", source.revision):
            raise ConfigError(f"{source.revision!r} is not a branch, a tag or a commit")
    return source


def _parse(text: str) -> Source:
    if not text or not text.isprintable():
        raise ConfigError(f"a source must be one line of text; {_FORMS}")
    if text.lower().startswith(_OLLAMA):
        return _ollama(text)
    if text.lower().startswith(tuple(f"{host}/" for host in _HUB_HOSTS)):
        text = f"https://{text}"
    if SCHEME.match(text):
        return _url(text)
    body, tag = _untag(text)
    parts = body.rstrip("/").split("/")
    if body.startswith(("/", "~", ".")) or (len(parts) <= 2 and is_gguf(body)):
        return LocalSource(body, tag)
    return _hub(parts, tag)


def _ollama(text: str) -> OllamaSource:
    if not (match := _OLLAMA_NAME.fullmatch(text[len(_OLLAMA) :])):
        raise ConfigError(
            f"{redacted(text)!r} is not an Ollama model's name; write {_OLLAMA} and a name from "
            f"`ollama list`, such as {_OLLAMA}qwen3:8b"
        )
    host, namespace, model, tag = match.groups()
    return OllamaSource(
        host or _OLLAMA_HOST, namespace or _OLLAMA_NAMESPACE, model, tag or "latest"
    )


def _untag(text: str) -> tuple[str, str | None]:
    if not (match := _TAGGED.fullmatch(text)):
        return text, None
    body, tag = match.groups()
    if is_gguf(body):
        raise ConfigError(f"{redacted(body)} names one file, so it takes no :{tag}")
    if is_gguf(tag):
        # Ollama writes org/repo:file.gguf, but in a path the colon is part of the name.
        return (text if text.startswith(("/", "~", ".")) else f"{body}/{tag}"), None
    return body, None if tag == "latest" else tag


def _url(text: str) -> Source:
    try:
        url = urlsplit(text)
        host, _ = url.hostname, url.port
    except ValueError:
        raise ConfigError(
            f"{redacted(text)} is not a valid URL; percent-encode special characters in a password"
        ) from None
    if url.scheme == "file":
        if "%00" in url.path:
            raise ConfigError(f"{redacted(text)} holds a NUL character, which no path can")
        return LocalSource(*_untag(unquote(url.path) or "/"))
    if url.scheme == "hf":
        body, tag = _untag(redacted(text)[len("hf://") :])
        return _hub(body.rstrip("/").split("/"), tag)
    if url.scheme not in _SCHEMES or not host:
        raise ConfigError(f"cannot fetch {redacted(text)}; {_FORMS}")
    if url.scheme in ("http", "https"):
        if host in _HUB_HOSTS:
            return _hub_url(url)
        if not url.path.strip("/") and not url.query:
            raise ConfigError(f"{redacted(text)} names no file; give the URL of a GGUF file")
        _untag(url.path)  # refuses a tag after a file
        return RemoteSource(urlunsplit(url._replace(fragment="")))
    if "@" in url.netloc:
        raise ConfigError(
            f"{redacted(text)}: credentials belong in the environment, not in the URL"
        )
    body, tag = _untag(text.split("://", 1)[1])
    return RemoteSource(f"{_SCHEMES[url.scheme]}://{body.rstrip('/')}", tag)


def _hub_url(url: SplitResult) -> HubSource:
    body, tag = _untag(url.path.strip("/"))
    parts = [unquote(part) for part in body.split("/")]
    if parts[0] in ("datasets", "spaces", "collections"):
        raise ConfigError(f"{redacted(url.geturl())} is not a model repository")
    if len(parts) >= 4 and parts[2] in ("blob", "resolve", "raw", "tree"):
        end = 6 if parts[3] == "refs" else 4  # refs/pr/7, written without escapes
        source = _hub(parts[:2] + parts[end:], tag)
        return replace(source, revision="/".join(parts[3:end]))
    if picked := re.search(r"(?:^|&)show_file_info=([^&]+)", url.query):
        parts = parts[:2] + unquote(picked[1]).split("/")
    return _hub(parts, tag)


def _hub(parts: list[str], tag: str | None) -> HubSource:
    text, repo = "/".join(parts), "/".join(parts[:2])
    valid = len(parts) >= 2 and all(_NAME.fullmatch(part) for part in parts[:2])
    if not valid or "--" in repo or ".." in repo or not all(map(_is_plain, parts)):
        raise ConfigError(f"{redacted('x://' + text)[4:]!r} is not a model source; {_FORMS}")
    if len(parts) > 2 and text.lower().endswith(_OTHER_WEIGHTS):
        raise ConfigError(f"{text} is not a GGUF file; write {repo} to have it converted")
    return HubSource(repo, "/".join(parts[2:]), tag)


def _is_plain(part: str) -> bool:
    return part not in ("", ".", "..") and part.isprintable() and not re.search(r"[/\\]", part)
