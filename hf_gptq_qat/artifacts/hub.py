"""Upload a saved checkpoint to the Hub, in one commit."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError
from transformers.utils import CONFIG_NAME

from hf_gptq_qat.artifacts.card import CARD_FILE, read_card, render_card
from hf_gptq_qat.artifacts.load import read_headers
from hf_gptq_qat.artifacts.manifest import MANIFEST_FILE, UNEVALUATED, Manifest, manifest_text, read_manifest, sha256
from hf_gptq_qat.data.origin import PROCESSOR_FILES

WEIGHT_FILES = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model.bin.index.json",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    *PROCESSOR_FILES,
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


class UploadError(OSError):
    """The Hub refused a request, or could not be reached."""


@dataclass(frozen=True, repr=False)  # it holds the token
class Upload:
    """Where and how to push: the arguments of transformers' `push_to_hub`, and `force`."""

    repo_id: str
    commit_message: str | None = None
    commit_description: str | None = None
    private: bool | None = None
    token: bool | str | None = None
    revision: str | None = None
    create_pr: bool = False
    tags: str | list[str] | None = None
    force: bool = False

    def __post_init__(self) -> None:
        validate_repo_id(self.repo_id)


def check_gate(manifest: Manifest, upload: Upload) -> None:
    if not (manifest["decision"]["passed"] or upload.force):
        raise ValueError(f"not pushed, as {manifest['decision']['reason']}; force=True or --force pushes it anyway")


def check_access(upload: Upload) -> None:
    """Find out what can be, before long work and without creating anything."""
    api = HfApi(token=upload.token)
    with _explained(f"cannot push to {upload.repo_id}"):
        user = api.whoami()
        owner, _, name = upload.repo_id.rpartition("/")
        try:
            info = api.model_info(f"{owner or user['name']}/{name}")
        except RepositoryNotFoundError:
            info = None
    _check_privacy(info, upload)
    if upload.create_pr and info:
        return
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UploadError(f"cannot push to {upload.repo_id}: the token can only read")
    if owner.lower() not in ("", *(account["name"].lower() for account in (user, *user.get("orgs", ())))):
        raise UploadError(f"cannot push to {upload.repo_id}: the token is {user['name']}'s, who is not in {owner}")


def push_folder(folder: Path, upload: Upload) -> Any:
    """Push the checkpoint's own files, and nothing else that lies in `folder`. Returns the commit."""
    manifest = _as_it_is(folder)
    check_gate(manifest, upload)
    cards = read_card(folder)
    api, revision = HfApi(token=upload.token), upload.revision
    with _explained(f"the upload to {upload.repo_id} failed", "; nothing is half committed, and it can be run again"):
        repo_id = api.create_repo(upload.repo_id, private=upload.private, exist_ok=True).repo_id
        if revision is not None and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        info = api.model_info(repo_id, revision=revision)
        _check_privacy(info, upload)
        there = {file.rfilename for file in info.siblings or ()}
        if CARD_FILE in there:
            cards += read_card(Path(api.hf_hub_download(repo_id, CARD_FILE, revision=info.sha)).parent)
        branch = None if revision in (None, "main") or str(revision).startswith("refs/") else revision
        contents: dict[str, Any] = {name: folder / name for name in manifest["files"]} | {
            MANIFEST_FILE: manifest_text(manifest).encode(),
            CARD_FILE: render_card(manifest, cards, repo_id, branch, upload.tags).encode(),
        }
        replaced = WEIGHT_FILES + (TOKENIZER_FILES if "tokenizer_config.json" in contents else ())
        stale = sorted(name for name in there - contents.keys() if _matches(name, replaced))
        return api.create_commit(
            repo_id,
            [*(CommitOperationAdd(*item) for item in contents.items()), *map(CommitOperationDelete, stale)],
            commit_message=upload.commit_message or "Upload quantized model",
            commit_description=upload.commit_description,
            revision=revision,
            create_pr=upload.create_pr,
            parent_commit=info.sha,  # so that an edit to the card since we read it is not overwritten
        )


def _as_it_is(folder: Path) -> Manifest:
    """The manifest, with the hashes that the files have now, and no evaluation if the model is no longer the same."""
    manifest = read_manifest(folder)
    saved = manifest["files"]
    if missing := [name for name in saved if not (folder / name).is_file() and not _matches(name, TOKENIZER_FILES)]:
        raise FileNotFoundError(f"{folder / missing[0]} is missing")
    if "quantization_config" not in json.loads((folder / CONFIG_NAME).read_bytes()):
        raise ValueError(f"another model has been saved over the checkpoint in {folder}")
    tokenizer = {file.relative_to(folder).as_posix() for name in TOKENIZER_FILES for file in folder.glob(name)}
    hashes = {name: sha256(folder / name) for name in sorted({*saved, *tokenizer}) if (folder / name).is_file()}
    for name in saved:
        if _matches(name, (CONFIG_NAME, *WEIGHT_FILES)) and hashes[name] != saved[name]:
            _require_whole(folder / name)
            reason = f"{name} has changed since the model was evaluated"
            manifest |= {"evaluation": None, "decision": UNEVALUATED | {"reason": reason}}
    return manifest | {"files": hashes}


def _require_whole(file: Path) -> None:
    try:
        read_headers([str(file)])
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged, so it cannot be pushed: {error}") from error


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def _check_privacy(info: Any, upload: Upload) -> None:
    if upload.private and info is not None and info.private is False:
        raise ValueError(f"{upload.repo_id} exists and is public: make it private on the Hub, or choose another name")


@contextmanager
def _explained(what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is ValueError:  # bad input, which says what is wrong with it
            raise
        raise UploadError(f"{what}: {_cause(error)}{advice}") from error


def _cause(error: BaseException) -> str:
    """The client wraps some errors in others that say less."""
    if isinstance(error, LocalTokenNotFoundError):
        return "there is no token: run `hf auth login`, or set HF_TOKEN"
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        meaning = {
            401: "the token is missing, invalid or expired: run `hf auth login`",
            403: "the token may not write there",
            412: "the repo changed meanwhile",
        }.get(status, error.server_message or error.response.reason_phrase)
        return f"the Hub answered {status} ({meaning})"
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):  # of whichever httpx the client uses
        return f"the connection was lost or refused ({error})"
    return _cause(error.__cause__) if error.__cause__ else str(error)
