"""A language model inside an environment, such as a customer or a judge, whose replies are recorded on disk.

The same task and actions must give the same observations, and no model promises that. So the first reply to a
conversation is the only one: every thread, worker, rank and later run reads it from the record. That is a folder with
a small file for each reply, `CLEANOPD_REPLIES` or else ~/.cache/cleanopd/replies. It may be moved or deleted.

A local model is loaded once in each process that asks it. In the trainer's process it runs on the rank's GPU. In a
worker it keeps to the CPU, since eight workers would put eight copies on that GPU. So an environment should be
`isolated` if its speaker has a `url`, which lets requests overlap, and not otherwise.
"""

import hashlib
import json
import os
import re
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from envs import UsageError, after_reasoning, require_packages, undated_template

DEFAULT_MODEL = "Qwen/Qwen3-4B-Instruct-2507"  # holds a role, answers without reasoning first, and takes only 8 GB
_LOCAL_TOKENS = 512  # an endpoint gets no limit, since a reasoning model may need thousands
_TRIES = 3  # for a reply that can be used
_RETRIES, _TIMEOUT = 5, 120  # the client waits and repeats a request that was rate-limited, timed out or failed
_ONE_AT_A_TIME = threading.Lock()  # threads share the local model

Messages = list[dict[str, str]]  # each has a `role` and a `content`


class Speaker:
    """`model` is a hub id or a folder, or with `url` the name of a model at that OpenAI-compatible endpoint."""

    def __init__(self, model: str, url: str | None = None) -> None:
        if not (isinstance(model, str) and model.strip()):
            raise UsageError(f"--env_args: a model must be a hub id, a folder or a served name, not {model!r}.")
        if url is not None:
            if not (isinstance(url, str) and url.lower().startswith(("http://", "https://"))):
                raise UsageError(f"--env_args: a URL must begin with http:// or https://, but it is {url!r}.")
            require_packages("openai", "openai")
        self.model, self.url = model, url
        self._identity: object = model  # without the URL: a server often comes back on another port
        if url is None and (folder := Path(os.path.expanduser(model))).is_dir():
            self.model = str(folder.resolve())
            weights = sorted(folder.glob("*.safetensors"))  # they may be trained further in place
            self._identity = [self.model, [path.stat().st_mtime_ns for path in weights]]

    def say(self, messages: Messages) -> str:
        """The model's next message, without its reasoning."""
        # A lone surrogate can be neither sent nor tokenised.
        messages = [message | {"content": message["content"].encode(errors="replace").decode()} for message in messages]
        key = hashlib.sha256(json.dumps([self._identity, messages], sort_keys=True).encode()).hexdigest()
        record = Path(os.environ.get("CLEANOPD_REPLIES") or "~/.cache/cleanopd/replies").expanduser()
        path = record / key[:2] / key[2:]
        if not path.exists():
            reply = _ask_endpoint(self.model, self.url, messages) if self.url else _ask_local(self.model, messages)
            _write_once(path, reply)
        return path.read_bytes().decode()


def verdict(reply: str) -> bool | None:
    """A judge's yes or no, or None if it gave neither. Ask for it as the last line, or as the whole reply.

    It counts alone on the last line, after a label such as `Verdict:`, or else as the first word, as in `No, it is 5`.
    """
    text = re.sub(r"[*_`\"'#]", "", after_reasoning(reply)).strip().lower()
    found = re.search(r"(?:^|[\n:.])[^\w\n]*(yes|no)\W*\Z", text) or re.match(r"\W*(yes|no) *(?:[\n\r.,;:!(]|- )", text)
    return found[1] == "yes" if found else None


def _write_once(path: Path, text: str) -> None:
    """A link appears whole or not at all, and fails if the name is taken, so the first writer wins without a lock."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(text.encode(errors="replace"))
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    except OSError as error:
        raise UsageError(f"Cannot record a model's reply: {error}. Set CLEANOPD_REPLIES to another folder.") from None


def _ask_endpoint(model: str, url: str, messages: Messages) -> str:
    """An error of the endpoint is a `UsageError`, which ends the run. One of this conversation alone is not."""
    import openai

    client = _client(url)
    options, fix = {"temperature": 0}, "Check the URL, the model's name and OPENAI_API_KEY."
    failure: Exception
    for _ in range(_TRIES):
        try:
            choice = client.chat.completions.create(model=model, messages=messages, **options).choices[0]
            # The server's template may have opened the reasoning, so a cut-off reply counts only if it has closed it.
            opened = "<think>" if choice.finish_reason == "length" else ""
            if reply := after_reasoning(opened + (choice.message.content or "")):
                return reply
            failure = RuntimeError(f"The replies of {model} at {url} are empty or cut off.")
        except openai.BadRequestError as error:
            failure = RuntimeError(f"{url} refused a conversation: {str(error)[:300]}")
            if not (options and "temperature" in str(error)):
                break
            options = {}  # some reasoning models accept only their default
        except openai.OpenAIError as error:
            raise UsageError(f"{url} failed: {str(error)[:300]}\n{fix}") from None
        except (ValueError, AttributeError, LookupError, TypeError):  # the client does not check what it is sent
            failure = UsageError(f"The replies of {url} are not chat completions.\n{fix}")
    raise failure


@cache
def _client(url: str) -> Any:
    import openai

    key = os.environ.get("OPENAI_API_KEY") or "none"
    return openai.OpenAI(base_url=url, api_key=key, timeout=_TIMEOUT, max_retries=_RETRIES)


def _ask_local(name: str, messages: Messages) -> str:
    with _ONE_AT_A_TIME:
        tokenizer, model = _load(name)
        # Text that spells a marker such as <|im_end|> stays text, or an agent could write its judge's turn.
        markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        for marker in markers:
            messages = [m | {"content": m["content"].replace(marker, f"{marker[0]} {marker[1:]}")} for m in messages]
        template = undated_template(tokenizer)
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )
        prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt").to(model.device)
        length = prompt["input_ids"].shape[1]
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if limit and length + _LOCAL_TOKENS > limit:
            raise UsageError(
                f"{name} reads {limit} tokens, and needs {length + _LOCAL_TOKENS} here. Choose one that reads more."
            )
        written = model.generate(**prompt, max_new_tokens=_LOCAL_TOKENS)[0, length:]
        opened = "<think>" if text.rstrip().endswith("<think>") else ""  # some templates ignore enable_thinking
        reply = after_reasoning(opened + tokenizer.decode(written))  # with special tokens, which may mark the reasoning
    if not reply and len(written) == _LOCAL_TOKENS:
        raise RuntimeError(f"{name} gave no answer in {_LOCAL_TOKENS} tokens. Serve a model that reasons at a URL.")
    for marker in markers:
        reply = reply.replace(marker, "")
    return reply.strip()


@cache
def _load(name: str) -> tuple[Any, Any]:
    import torch
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
    from transformers.utils import logging

    logging.disable_progress_bar()
    try:
        # In the dtype that they were saved in, weights are mapped from the file, so processes on a CPU share them.
        model = AutoModelForCausalLM.from_pretrained(name, dtype="auto", trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, SafetensorError) as error:
        fix = "Give a hub id that you can reach or a model's folder. A served model needs its URL."
        raise UsageError(f"Cannot load the model {name}: {str(error).strip().splitlines()[0]}\n{fix}") from None
    if not tokenizer.chat_template:
        raise UsageError(f"{name} has no chat template. Use its chat or instruct version.")
    stop = model.generation_config.eos_token_id or tokenizer.eos_token_id
    # Greedy, whatever temperature or penalty the model ships with.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop, pad_token_id=tokenizer.eos_token_id)
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_initialized() else "cpu"
    return tokenizer, model.to(device)
