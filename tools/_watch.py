"""A saved model as a `Player` that shows each reply and observation when it comes, not after the episode."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import fields
from typing import Any

from common import models, ranks
from common.chat import Chat
from common.rollouts import Player
from common.run import origins
from common.sampling import TransformersSampler
from common.settings import Settings, require
from envs import Step, UsageError
from envs.pool import Pool


@contextmanager
def watched(
    student: str, settings: dict[str, Any], say: Callable[[str], None], show: Callable[[Step], None]
) -> Iterator[Player]:
    """Prompts and sampling follow `settings`, which may be a method's. The precision suits this machine."""

    class ShownChat(Chat):
        def decode(self, reply: list[int]) -> str:
            say("> " + (text := super().decode(reply)).replace("\n", "\n| "))
            return text

    class ShownPool(Pool):
        def call(self, slot: int, method: str, *arguments: str) -> Future[Any]:
            future = super().call(slot, method, *arguments)
            if error := future.exception():  # a training would leave the episode out; here it is all there is
                raise error if isinstance(error, UsageError) else RuntimeError(f"Environment error. {error}")
            (show if method == "step" else say)(future.result())
            return future

    known = {field.name: settings[field.name] for field in fields(Settings) if field.name in settings}
    known.update(student=origins.resolve(student), precision="auto")
    cfg = Settings(**known)
    with closing(ShownPool(cfg.env, cfg.env_args, 1)) as pool:
        tokenizer = models.load_tokenizer(cfg.student)
        cfg.max_context = min(cfg.max_context, models.context_limit(cfg.student) or cfg.max_context)
        require(cfg.max_new_tokens < cfg.max_context, f"Set --max_new_tokens below the context of {cfg.max_context}.")
        chat, dtype = models.load_chat(cfg.student, cfg, ShownChat), models.compute_dtype(cfg)
        sampler = TransformersSampler(cfg, models.vocabulary_size(cfg.student, tokenizer), chat.stop_ids)
        weights = models.load_model(cfg.student).named_parameters
        player = Player(cfg, chat, pool, sampler, lambda: ((k, w.data.to(ranks.DEVICE, dtype)) for k, w in weights()))
        with player.awake():
            yield player
