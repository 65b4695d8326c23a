"""Prompts as token ids, put together from the chat template's pieces so that sampled ids are never encoded again."""

from bisect import bisect_left
from functools import lru_cache, partial
from typing import Any, Literal

from common.episodes import Turn
from common.settings import require


def first_message(hint: str, instructions: str, opening: str) -> str:
    """Privileged text, if there is any, heads the chat."""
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
        mark = "@@@@"
        messages = [{"role": role, "content": mark} for role in ("user", "assistant", "user")]
        first = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True).split(mark)
        later = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(mark)
        require((len(first), len(later)) == (2, 4), "The chat template does not show each message exactly once.")
        self._start, self._first_ask, self._between, self._ask = (
            tokenizer.encode(piece, add_special_tokens=False) for piece in (*first, *later[2:])
        )
        # A reply ends with the template's own marker, which need not be the tokenizer's end of text.
        marked = self._between and self._between[0] in tokenizer.added_tokens_decoder
        self.end_of_reply: int = self._between[0] if marked else tokenizer.eos_token_id
        self.stop_ids: list[int] = sorted({self.end_of_reply, tokenizer.eos_token_id} - {None})

    def encode(self, text: str) -> list[int]:
        """Text stays text: an observation that spells out a chat marker does not become one."""
        return list(self._encode(text))

    def decode(self, reply: list[int]) -> str:
        return self._tokenizer.decode([token for token in reply if token not in self.stop_ids])

    def tokens_of(self, reply: list[int], start: int, end: int) -> slice:
        """Which of a reply's tokens spell the characters from `start` to `end` of its decoded text."""
        text = self.decode(reply)

        def needed(characters: int) -> int:
            return bisect_left(
                range(len(reply)), True, key=lambda n: self.decode(reply[:n]).startswith(text[:characters])
            )

        first = needed(start)
        return slice(first - (len(self.decode(reply[:first])) > start), needed(end))  # a token can straddle the start

    def opening(self, text: str) -> list[int]:
        """The ids of a first user message, up to where the reply begins."""
        return self._start + self.encode(text) + self._first_ask

    def exchange(self, reply: list[int], observation: str) -> list[int]:
        """The ids that one turn adds to a prompt, up to where the next reply begins."""
        closed = reply[-1:] == self._between[:1]  # a reply that was cut off lacks its end marker
        return reply + self._between[closed:] + self.encode(observation) + self._ask

    def prompt(self, message: str, turns: list[Turn], history: int | Literal["all"] = "all") -> list[int]:
        """The ids of the next turn's prompt: the first message, then the last `history` of the turns so far."""
        dropped = 0 if history == "all" else max(len(turns) - history, 0)
        if turns and not dropped:
            return turns[-1].prompt + self.exchange(turns[-1].reply, turns[-1].observation)
        if dropped:
            message += (
                f"\n\nTurns since then, not shown: {dropped}. They led to this:\n{turns[dropped - 1].observation}"
            )
        prompt = self.opening(message)
        for turn in turns[dropped:]:
            prompt += self.exchange(turn.reply, turn.observation)
        return prompt
