"""A model that is asked for text, such as a hint or a verdict. Answers are saved as they come, to be paid once."""

import json
import os
import pkgutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TypeVar

from common import models, ranks
from common.run import Run, folder
from common.run.records import digest
from common.settings import require
from envs import UsageError, require_packages

_T = TypeVar("_T")
_TRIES = 3  # for a reply that can be used
_RETRIES, _AT_ONCE = 5, 8  # the client waits and repeats a request that was rate-limited, timed out or failed
_TEMPERATURE = 0.7  # of a local model; an endpoint keeps its default, since some refuse any other


class Writer:
    """`name` is `student`, a local model, `module:function` from a prompt to a reply, or with `url` a model there.

    Make it early, so that a wrong name is refused before any work. The answers of the run `reuse` count as saved.
    """

    def __init__(
        self, run: Run, name: str, url: str | None, tokens: int, timeout: float, reuse: Path | None = None
    ) -> None:
        self._run, self._url, self._tokens, self._timeout = run, url, tokens, timeout
        self._name = self.identity = name
        self._files = [path / "answers.jsonl" for path in (reuse, run.folder) if path]
        if url:
            require_packages("openai", "openai")
            require(url.lower().startswith(("http://", "https://")), f"{url} must begin with http:// or https://.")
            require(name != "student", f"Name the model that {url} serves.")
            self._answer = self._from_endpoint
        elif ":" in name:
            try:
                function = pkgutil.resolve_name(name)
            except (ImportError, AttributeError, ValueError) as error:
                raise UsageError(f"{name} is no module:function ({error}). A served model needs its URL.") from None
            self._answer = lambda prompts: (
                (key, str(function(text) or "")) for key, text in prompts.items() if ranks.RANK == 0
            )
        else:
            self._name = run.start if name == "student" else models.resolve(name)
            models.load_tokenizer(self._name)
            self.identity = run.origin if name == "student" else models.identity(self._name)
            self._answer = self._from_local_model

    def ask(self, prompts: list[str], read: Callable[[int, str], _T | None]) -> list[_T | None]:
        """`read(i, reply)` for each prompt. While it gives None, the prompt is asked again. All ranks must call it."""
        results: list[_T | None] = [None] * len(prompts)
        for attempt in range(_TRIES):
            unread = [i for i, result in enumerate(results) if result is None]
            keys = {i: digest([self.identity, self._tokens, prompts[i], attempt]) for i in unread}
            replies = self._replies({key: prompts[i] for i, key in keys.items()})
            for i, key in keys.items():
                reply = replies[key].rpartition("</think>")[2].strip()
                results[i] = read(i, reply) if reply and "<think>" not in reply else None
        if failed := results.count(None):
            way_out = "Start a new run with --reuse, and another model or more --answer_tokens."
            require(failed < len(prompts), f"{self._name} gave no usable reply. See {self._files[-1]}. {way_out}")
            ranks.say(f"Warning: {failed} of {len(prompts)} prompts got no usable reply. See {self._files[-1]}.")
        return results

    def _replies(self, prompts: dict[str, str]) -> dict[str, str]:
        saved = {file: folder.read_lines(file) if ranks.RANK == 0 else [] for file in self._files}
        ours = self._files[-1]
        folder.write(ours, "".join(json.dumps(line) + "\n" for line in saved[ours]))  # a kill can leave half a line
        replies = {line["key"]: line["reply"] for lines in saved.values() for line in lines if line["key"] in prompts}
        replies, problem = ranks.gather(replies)[0], None
        try:
            for key, reply in self._answer({key: text for key, text in prompts.items() if key not in replies}):
                replies[key] = reply
                folder.append(ours, {"key": key, "model": self._name, "prompt": prompts[key], "reply": reply})
        except UsageError as error:
            problem = str(error)
        replies, problem = ranks.gather((replies, problem))[0]
        require(not problem, str(problem))
        return dict.fromkeys(prompts, "") | replies

    def _from_local_model(self, prompts: dict[str, str]) -> Iterator[tuple[str, str]]:
        if not prompts:
            return
        player = self._run.guest(self._name, max_new_tokens=self._tokens, max_context=10**9)
        pending, size = list(prompts), player.cfg.parallel_episodes * ranks.SIZE
        for start in range(0, len(pending), size):
            keys = pending[start : start + size]
            for key, dialogue in zip(keys, player.ask([prompts[key] for key in keys], keys, _TEMPERATURE), strict=True):
                yield key, dialogue.turns[0].text if dialogue.turns else ""

    def _from_endpoint(self, prompts: dict[str, str]) -> Iterator[tuple[str, str]]:
        """Rank 0 asks. After a failure it sends nothing new, but still takes the answers that are under way."""
        if ranks.RANK > 0 or not prompts:
            return
        import openai

        key = os.environ.get("OPENAI_API_KEY") or "none"
        client = openai.OpenAI(base_url=self._url, api_key=key, timeout=self._timeout, max_retries=_RETRIES)
        failures, refusals = list[str](), list[str]()

        def without_key(answer: object) -> str:
            return str(answer).replace(key, "[key]") if len(key) >= 8 else str(answer)  # a server may repeat it

        def request(prompt: str) -> str | None:
            for _ in range(0 if failures else _TRIES):
                try:
                    messages: list = [{"role": "user", "content": prompt}]
                    answer = client.chat.completions.create(
                        model=self._name, messages=messages, max_completion_tokens=self._tokens
                    )
                    return without_key("" + (answer.choices[0].message.content or ""))
                except openai.BadRequestError as error:  # such as one prompt that is too long
                    refusals.append(without_key(error))
                    return None
                except openai.OpenAIError as error:
                    failures.append(without_key(error))
                    return None
                except (ValueError, AttributeError, LookupError, TypeError):
                    continue  # the client does not check what it is sent
            failures.append("Its replies are not chat completions.")
            return None

        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            requests = {threads.submit(request, prompt): key for key, prompt in prompts.items()}
            yield from (
                (requests[done], text) for done in as_completed(requests) if (text := done.result()) is not None
            )
        finally:
            threads.shutdown(cancel_futures=True)
            client.close()
        if refusals:
            ranks.say(f"Warning: {self._url} refused {len(refusals)} prompts: {refusals[0][:300]}")
        if failures:
            raise UsageError(
                f"{self._url} failed: {failures[0][:300]}\nIts answers are saved. The same command continues."
            )
