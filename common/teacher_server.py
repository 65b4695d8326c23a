"""Scores from a vLLM server, through `prompt_logprobs`. common/teachers.py makes the prompts.

vLLM computes those at temperature 1, whatever a request says, and never from its prefix cache: a cached token would
have no score. So a row costs its whole length, and the turns of a growing chat are sent as one.
"""

import json
import time
from collections.abc import Callable, Iterator, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException
from typing import Any, Literal
from urllib.error import HTTPError
from urllib.request import Request, urlopen
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from common import ranks
from common._interrupts import RunError
from common.episodes import Episode, Turn, turns_of
from common.logits import TopK
from common.settings import Settings, require
from envs import UsageError
from envs.redaction import api_key, printable, redact

WAITS: tuple[float, ...] = (1, 2, 4, 8, 15, 30, 60)  # seconds between the tries of a request
_TIMEOUT = 300  # seconds for one answer
_SIDE_BY_SIDE = 16  # requests of one rank


class _Failure(Exception):
    """The server has refused, has stayed away, or has answered with something else than scores."""


class Server:
    """All ranks make it, and call `score` with the same turns."""

    def __init__(self, url: str, names: list[str], cfg: Settings, k: int | None) -> None:
        """The server must list its model under one of `names`. It is asked for the `k` likeliest tokens too."""
        require(redact(url) == url, "--teacher_url holds a secret. Put the key in OPENAI_API_KEY instead.")
        require(url.startswith(("http://", "https://")), f"--teacher_url must begin with http:// or https://: {url}")
        require(cfg.temperature == 1, "A server scores only at temperature 1, so --teacher_url needs --temperature 1.")
        self.k = k or 0
        self.gives: Literal["top_k", "sampled"] = "top_k" if k else "sampled"
        self._url = url
        self._likeliest: MutableMapping[Turn, TopK] = WeakKeyDictionary()
        with self._on_all_ranks(UsageError):
            self._connect(names, cfg.max_context)

    def _connect(self, names: list[str], max_context: int) -> None:
        try:
            listed = self._request("models", None, WAITS[:2])["data"]
            served = [model for model in listed if model["id"] in names or model.get("root") in names]
            if not served:
                raise _Failure(
                    f"it serves {', '.join(model['id'] for model in listed)}, and not {names[-1]}. "
                    "Name its model in --teacher, or start it with --served-model-name."
                )
            self._model = served[0]["id"]
            limit = served[0].get("max_model_len") or listed[0]["max_model_len"]  # an adapter has its base's
        except (KeyError, TypeError) as error:
            raise _Failure(f"its list of models is not vLLM's ({error!r}).") from None
        if limit < max_context:
            raise _Failure(f"it reads {limit} tokens. Raise its --max-model-len, or lower --max_context.")
        self.positions: int = limit - 1  # it must write a token too
        self._score_row([Turn([1, 2], [3, 4, 5, 6, 7, 8], [])])  # whatever it refuses shows before any training

    def score(self, episodes: list[Episode]) -> dict[Turn, Tensor]:
        """The log-probabilities of each turn's reply. Every rank sends a part of the requests."""
        rows = _rows(turns_of(episodes))
        with self._on_all_ranks(partial(RunError, together=True)), ThreadPoolExecutor(_SIDE_BY_SIDE) as threads:
            own = list(threads.map(self._score_row, ranks.share(rows)))  # a failure cancels those that wait
        scores = {}
        for row, answers in zip(rows, [answers for part in ranks.gather(own) for answers in part], strict=True):
            for turn, (logprobs, likeliest) in zip(row, answers, strict=True):
                scores[turn] = logprobs
                self._likeliest[turn] = likeliest
        return scores

    def likeliest(self, turns: list[Turn], swap: dict[int, int]) -> TopK:
        """At the reply tokens of turns that are scored already, on the device. `swap` gives the student's ids."""
        parts = [self._likeliest[turn] for turn in turns]
        ids = torch.cat([torch.zeros(0, self.k, dtype=torch.long), *(part.ids for part in parts)])
        logprobs = torch.cat([torch.zeros(0, self.k + 1), *(part.logprobs for part in parts)])
        swapped = ids.clone()
        for token, other in swap.items():
            swapped[ids == token] = other
        return TopK(swapped.to(ranks.DEVICE), logprobs.to(ranks.DEVICE))

    def _score_row(self, row: list[Turn]) -> list[tuple[Tensor, TopK]]:
        tokens = row[0].prompt + row[0].reply
        body = {"model": self._model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": self.k}
        answer = self._request("completions", body, WAITS)
        try:
            places = answer["choices"][0]["prompt_logprobs"]  # for each token of the row: {id: {"logprob": ...}}
            return [self._parse(places[len(turn.prompt) :][: len(turn.reply)], turn.reply) for turn in row]
        except (LookupError, TypeError, ValueError) as error:
            raise _Failure(f"its answer lacks the `prompt_logprobs` of the tokens sent ({error!r}).") from None

    def _parse(self, places: list[dict[str, Any]], reply: list[int]) -> tuple[Tensor, TopK]:
        sampled = []
        best = []
        for place, token in zip(places, reply, strict=True):
            given = {int(other): entry["logprob"] for other, entry in place.items()}  # the top k, and this token
            if not all(logprob <= 0 for logprob in given.values()):
                raise _Failure("its scores are no log-probabilities. Start it without --logprobs-mode.")
            if len(given) < self.k:
                raise _Failure(f"it gives {len(given)} tokens, and not --top_k {self.k}.")
            sampled.append(given[token])
            best.append(sorted(given.items(), key=lambda pair: -pair[1])[: self.k])
        pairs = torch.tensor(best, dtype=torch.float64).view(len(reply), self.k, 2)
        rest = (1 - pairs[..., 1].exp().sum(1, keepdim=True)).clamp(min=1e-7).log()  # fp32 tells no less
        return torch.tensor(sampled), TopK(pairs[..., 0].long(), torch.cat([pairs[..., 1], rest], 1).float())

    def _request(self, path: str, body: dict[str, Any] | None, waits: tuple[float, ...]) -> Any:
        address = f"{self._url.rstrip('/').removesuffix('/v1')}/v1/{path}"
        request = Request(address, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"})
        if api_key(self._url):
            request.add_unredirected_header("Authorization", f"Bearer {api_key(self._url)}")
        for wait in (0, *waits):
            time.sleep(wait)
            try:
                with urlopen(request, timeout=_TIMEOUT) as response:
                    return json.load(response)
            except HTTPError as error:
                with error:
                    cause = f"{error.code} {printable(error.read().decode(errors='replace'))[:400]}"
                if error.code < 500 and error.code not in (408, 429):
                    advice = " --top_k may not exceed its --max-logprobs." if "logprobs" in cause else ""
                    raise _Failure(f"it refuses with {cause}{advice}") from None
            except (OSError, HTTPException, ValueError) as error:
                cause = str(error)
        raise _Failure(f"it has not answered in {1 + len(waits)} tries: {cause}")

    @contextmanager
    def _on_all_ranks(self, error: Callable[[str], Exception]) -> Iterator[None]:
        """If the server fails one rank, all raise this error."""
        problem = None
        try:
            yield
        except _Failure as failure:
            problem = printable(f"The teacher's server at {self._url} cannot be used: {failure}")
        for message in filter(None, ranks.gather(problem)):
            raise error(message)


def _rows(turns: list[Turn]) -> list[list[Turn]]:
    """The turns that one request scores, the longest first. Sorting puts each just after one that extends it."""
    rows: list[list[Turn]] = []
    longest: list[int] = []
    for turn in sorted(turns, key=lambda turn: turn.prompt + turn.reply, reverse=True):
        tokens = turn.prompt + turn.reply
        if longest[: len(tokens)] != tokens:
            longest = tokens
            rows.append([])
        rows[-1].append(turn)
    return rows
