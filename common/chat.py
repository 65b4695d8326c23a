"""Prompts as token ids, put together from the chat template's pieces so that sampled ids are never encoded again."""

from bisect import bisect_left
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from common.episodes import Turn
from common.settings import require

_MARK = "@@@@"


def first_message(hint: str, instructions: str, opening: str) -> str:
    """Privileged text, if there is any, is prepended to the chat. `opening` is the initial observation."""
    return "\n\n".join(filter(None, [hint, instructions, opening]))


class Chat:
    """A model's chat format.

    The template is rendered once, around placeholders. Rendering it on every turn would re-encode the replies, and
    some templates also delete earlier reasoning.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        plain = partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True, verbose=False)
        self._encode = lru_cache(1024)(plain)  # the members of a group see the same texts
        first, later = self._pieces("user"), self._pieces("user", "assistant", "user")
        require((len(first), len(later)) == (2, 4), "The chat template does not show each message exactly once.")
        self._start, self._first_ask, self._between, self._ask = *first, *later[2:]
        # A reply ends with the template's own marker, which need not be the tokenizer's end of text.
        marked = self._between and self._between[0] in tokenizer.added_tokens_decoder
        self.end_of_reply: int = self._between[0] if marked else tokenizer.eos_token_id
        self.stop_ids: list[int] = sorted({self.end_of_reply, tokenizer.eos_token_id} - {None})

    def encode(self, text: str) -> list[int]:
        """Text stays text: an observation that spells out a chat marker does not become one."""
        return list(self._encode(text))

    def fits(self, text: str, tokens: int) -> bool:
        """Whether it takes fewer tokens than this. A text that is far too long is not even encoded."""
        return len(text) < 100 * tokens and len(self._encode(text)) < tokens

    def decode(self, reply: list[int]) -> str:
        return self._tokenizer.decode([token for token in reply if token not in self.stop_ids])

    def spell(self, reply: list[int]) -> list[str]:
        """The text of each token, the stop token too. A character of several tokens appears at its last."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._tokenizer.backend_tokenizer, token) or "" for token in reply]

    def tokens_of(self, reply: list[int], start: int, end: int) -> slice:
        """Which of a reply's tokens spell the characters from `start` to `end` of its decoded text."""
        text = self.decode(reply)

        def needed(characters: int) -> int:
            return bisect_left(
                range(len(reply)), True, key=lambda n: self.decode(reply[:n]).startswith(text[:characters])
            )

        first = needed(start)
        return slice(first - (len(self.decode(reply[:first])) > start), needed(end))  # a token can straddle the start

    def opening(self, text: str, system: str = "") -> list[int]:
        """The ids of a first user message, up to where the reply begins. `system` joins any default system message."""
        if system:
            (start, between, ask), default = self._with_system
            return (
                start + self.encode(f"{default}\n\n{system}" if default else system) + between + self.encode(text) + ask
            )
        return self._start + self.encode(text) + self._first_ask

    def exchange(self, reply: list[int], observation: str) -> list[int]:
        """The ids that one turn adds to a prompt, up to where the next reply begins."""
        closed = reply[-1:] == self._between[:1]  # a reply that was cut off lacks its end marker
        return reply + self._between[closed:] + self.encode(observation) + self._ask

    def prompt(
        self, message: str, turns: list[Turn], history: int | Literal["all"] = "all", system: str = ""
    ) -> list[int]:
        """The ids of the next turn's prompt: the first message, then the last `history` of the turns so far."""
        dropped = 0 if history == "all" else max(len(turns) - history, 0)
        if turns and not dropped:
            return turns[-1].prompt + self.exchange(turns[-1].reply, turns[-1].observation)
        if dropped:
            message += (
                f"\n\nTurns since then, not shown: {dropped}. They led to this:\n{turns[dropped - 1].observation}"
            )
        prompt = self.opening(message, system)
        for turn in turns[dropped:]:
            prompt += self.exchange(turn.reply, turn.observation)
        return prompt

    @cached_property
    def _with_system(self) -> tuple[list[list[int]], str]:
        """The template's pieces, and the system message that it writes when it is given none."""
        pieces = []
        with suppress(TemplateError):
            pieces = self._pieces("system", "user")
        require(len(pieces) == 3, "The chat template has no system message. Give --hint_role user.")
        start, between, plain = map(self._tokenizer.decode, (*pieces[:2], self._start))
        has_default = plain.startswith(start) and plain.endswith(between)
        return pieces, plain[len(start) : len(plain) - len(between)] if has_default else ""

    def _pieces(self, *roles: str) -> list[list[int]]:
        """What the template puts before, between and after messages of these roles."""
        messages = [{"role": role, "content": _MARK} for role in roles]
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return [self._tokenizer.encode(piece, add_special_tokens=False) for piece in text.split(_MARK)]
