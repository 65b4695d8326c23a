"""Prompts as token ids, put together from the chat template's pieces so that sampled ids are never encoded again."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, Literal

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from common.episodes import Turn
from common.settings import require
from envs import after_reasoning, undated_template
from envs.tools import ToolFormat

_MARK = "@@@@"
_NO_TOOLS = "The environment has `tools`, but the chat template has no calls that we can read. Try Qwen or Llama 3."


def first_message(hint: str, instructions: str, opening: str) -> str:
    """Privileged text, if there is any, is prepended to the chat. `opening` is the initial observation."""
    return "\n\n".join(filter(None, [hint, instructions, opening]))


class Chat:
    """A model's chat format.

    The template is rendered once, around placeholders. Rendering it on every turn would re-encode the replies, and
    some templates also delete earlier reasoning.
    """

    def __init__(
        self, tokenizer: Any, *, template_kwargs: Mapping[str, Any] | None = None, stop_ids: Iterable[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._options = {"chat_template": undated_template(tokenizer), **(template_kwargs or {})}
        encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        self._encode = lru_cache(1024)(partial(encode, split_special_tokens=True))  # a group sees the same texts
        self._encode_with_markers = lru_cache(1024)(encode)
        added = tokenizer.added_tokens_decoder
        self._markers = {i for i, token in added.items() if token.special and "think>" not in token.content}

        first, later = self._pieces("user"), self._pieces("user", "assistant", "user")
        require((len(first), len(later)) == (2, 4), "The chat template does not show each message exactly once.")
        self._first, self._later = first, later[2:]  # the text around the first user message, and around a later one
        ask = first[1]  # it ends where a reply begins
        self._header = later[1].removeprefix(ask) if later[1].startswith(ask) else ""  # a model writes it itself
        has_channels = self._count_markers(encode(self._header)) > 0  # as in gpt-oss: its marker ends only one channel

        # A reply ends with the template's own marker, which need not be the tokenizer's end of text.
        after_reply = encode(later[2])
        self._marked = bool(after_reply) and after_reply[0] in added
        self.end_of_reply: int = after_reply[0] if self._marked and not has_channels else tokenizer.eos_token_id
        self.stop_ids: list[int] = sorted({self.end_of_reply, tokenizer.eos_token_id, *stop_ids} - {None})

        self._opened = ask[ask.rfind("<think>") :] if ask.rstrip().endswith("<think>") else ""  # by the template
        switched_on = "enable_thinking" in str(tokenizer.chat_template) and "</think>" not in ask
        self.thinks: bool = bool(self._opened) or switched_on or has_channels  # whether it is asked to or not
        # Qwen3's Instruct models have this token but cannot write it, so they are asked for <thinking> instead.
        self._lacks_think = not self.thinks and any(token.content == "<think>" for token in added.values())
        tools = self._options.get("tools")
        self._tools = ToolFormat(self._render, tools, tokenizer.decode([self.end_of_reply])) if tools else None

    def with_tools(self, schemas: list[dict[str, Any]]) -> "Chat":
        """The same format, where the first message shows these tools, and a call's result has the tool role."""
        options = self._options | {"tools": schemas}
        chat = Chat(self._tokenizer, template_kwargs=options, stop_ids=self.stop_ids) if schemas else self
        require(not schemas or (chat._tools and chat._tools.is_readable()), _NO_TOOLS)
        return chat

    def encode(self, text: str) -> list[int]:
        """Text stays text: an observation that spells out a chat marker does not become one."""
        return list(self._encode(text))

    def encode_reply(self, text: str) -> list[int]:
        """The ids of a reply that was not sampled, such as an expert's, with its stop token."""
        text = self._tools.write(text) if self._tools else text
        if self._opened and (text.startswith("<think>") or "</think>" in text):
            text = text.removeprefix("<think>").lstrip("\n")
        elif self._opened:
            text = f"</think>\n\n{text}"
        ask = self._encode_with_markers(self._first[1])
        ids = self._fill([self._first[1] + self._header, ""], [text])
        own = ids[len(ask) :] if ids[: len(ask)] == ask else self.encode(text)  # a token may straddle the two
        return [*own, self.end_of_reply]

    def fits(self, text: str, tokens: int) -> bool:
        """Whether it takes fewer tokens than this. A text that is far too long is not even encoded."""
        return len(text) < 100 * tokens and len(self._encode(text)) < tokens

    def decode(self, reply: list[int]) -> str:
        """If the template has opened the reasoning, the text begins with that tag, so that it reads as any other."""
        return self._opened + self._tokenizer.decode([token for token in reply if token not in self.stop_ids])

    def spell(self, reply: list[int]) -> list[str]:
        """The text of each token, the stop token too. A character of several tokens appears at its last."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self._tokenizer.backend_tokenizer, token) or "" for token in reply]

    def tokens_of(self, reply: list[int], start: int, end: int) -> slice:
        """Which of a reply's tokens spell the characters from `start` to `end` of its decoded text."""
        text = self.decode(reply)

        def needed(characters: int) -> int:
            prefix = text[:characters]
            return bisect_left(range(len(reply)), True, key=lambda n: self.decode(reply[:n]).startswith(prefix))

        first = needed(start)
        return slice(first - (len(self.decode(reply[:first])) > start), needed(end))  # a token can straddle the start

    def opening(self, text: str, system: str = "") -> list[int]:
        """The ids of a first user message, up to where the reply begins. `system` joins any default system message."""
        if not system:
            return self._fill(self._first, [text])
        pieces, default = self._with_system
        return self._fill(pieces, [f"{default}\n\n{system}" if default else system, text])

    def exchange(self, reply: list[int], observation: str) -> list[int]:
        """The ids that one turn adds to a prompt, up to where the next reply begins."""
        results = self._tools and self._tools.results(after_reasoning(self.decode(reply)), observation)
        after = self._fill(*results) if results else self._fill(self._later, [observation])
        replaced = [*after[:1], *self.stop_ids] if self._marked else after[:1]  # by the template's own end marker
        return reply[:-1] + after if reply and reply[-1] in replaced else reply + after

    def prompt(
        self, message: str, turns: list[Turn], history: int | Literal["all"] = "all", system: str = ""
    ) -> list[int]:
        """The ids of the next turn's prompt: the first message, then the last `history` of the turns so far."""
        dropped = 0 if history == "all" else max(len(turns) - history, 0)
        if turns and not dropped:
            return turns[-1].prompt + self.exchange(turns[-1].reply, turns[-1].observation)
        if dropped:
            latest = turns[dropped - 1].observation
            message += f"\n\nTurns since then, not shown: {dropped}. They led to this:\n{latest}"
        prompt = self.opening(message, system)
        for turn in turns[dropped:]:
            prompt += self.exchange(turn.reply, turn.observation)
        return prompt

    def _fill(self, pieces: list[str], texts: list[str]) -> list[int]:
        """Texts between the template's pieces. They are encoded in one go, since tokens can straddle the joints."""
        if self._lacks_think:
            texts = [text.replace("<think>", "<thinking>").replace("</think>", "</thinking>") for text in texts]
        pairs = list(zip(pieces, [*texts, ""], strict=True))
        ids = self._encode_with_markers("".join(piece + text for piece, text in pairs))
        if self._count_markers(ids) == sum(self._count_markers(self._encode_with_markers(piece)) for piece in pieces):
            return list(ids)
        # A text spells out a marker, and must stay text.
        return [token for piece, text in pairs for token in self._encode_with_markers(piece) + self._encode(text)]

    def _count_markers(self, ids: list[int]) -> int:
        return sum(token in self._markers for token in ids)

    @cached_property
    def _with_system(self) -> tuple[list[str], str]:
        """The template's pieces, and the system message that it writes when it is given none."""
        pieces = []
        with suppress(TemplateError):
            pieces = self._pieces("system", "user")
        require(len(pieces) == 3, "The chat template has no system message. Give --hint_role user.")
        start, between, plain = *pieces[:2], self._first[0]
        has_default = plain.startswith(start) and plain.endswith(between)
        return pieces, plain[len(start) : len(plain) - len(between)] if has_default else ""

    def _pieces(self, *roles: str) -> list[str]:
        """What the template puts before, between and after messages of these roles."""
        return self._render([{"role": role, "content": _MARK} for role in roles]).split(_MARK)

    def _render(self, messages: list[dict[str, Any]]) -> str:
        options = {**self._options, "tokenize": False, "add_generation_prompt": True}
        return self._tokenizer.apply_chat_template(messages, **options)
