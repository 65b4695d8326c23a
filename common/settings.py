"""The settings that every script has. Each is a flag, which run/command_line.py reads."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from envs import DEFAULT_ENV, UsageError

# These decide what a student reads and writes, so a trained one brings them along.
OF_PROMPTS = ("env", "env_args", "history", "max_turns", "max_new_tokens", "chat_template_kwargs")
_Schedule = Literal["constant", "linear", "cosine"]
# The names of models beside the student, each with its use:
#   frozen     it scores replies, and stays on the devices      served     it scores them on a server
#   trained    it is frozen, after a stage has trained it       sampler    it rolls out, with `run.auxiliary`
#   ema        it is a moving average of the student            embedder   it turns texts into vectors
#   state      tensors like the student's trained weights, which are given to `run.remember_weights`
OtherModels = list[tuple[str, Literal["frozen", "trained", "ema", "served", "sampler", "embedder", "state"]]]


@dataclass
class Settings:
    """A method's dataclass extends this with its own fields and its paper's values. Comments are the --help text."""

    student: str = "tiny"  # a hub id, a folder, a run folder, `tiny`, or a short name such as Qwen2.5-7B
    env: str = DEFAULT_ENV  # a name, a Python file, a table of questions, or hf:NAME
    env_args: dict[str, Any] = field(default_factory=dict)  # for its constructor: JSON, or --env_args.KEY VALUE
    out: str | None = None  # the run folder; one that exists is resumed (default: a new one under runs/)
    seed: int = 0  # decides the order of tasks and every sample

    updates: int = 150  # 0 only evaluates
    max_env_steps: int | None = None  # the run ends early, with the update that brings `env_steps` to this total
    tasks_per_update: int = 16  # over all ranks
    group_size: int = 8  # rollouts of each task
    max_turns: int | None = None  # default: the environment's own limit
    max_new_tokens: int = 512  # in one reply
    history: int | Literal["all"] = "all"  # earlier turns that a prompt keeps
    max_context: int = 4096  # an episode ends when its next prompt and a full reply would not fit
    temperature: float = 1.0  # of training samples, and of every log-probability
    chat_template: str | None = None  # for the student, in place of its own: a Jinja file, or a model that has one
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON, such as enable_thinking

    lr: float = 1e-6  # AdamW's learning rate
    weight_decay: float = 0.01  # AdamW's
    max_grad_norm: float = 1.0  # gradients are clipped to this norm
    minibatch_turns: int = 256  # about this many turns in an optimiser step, over all ranks
    lora_rank: int = 0  # 0 trains all weights
    lr_schedule: _Schedule | None = None  # default: the method's own, or else constant
    warmup_updates: int = 0  # over which the learning rate rises to --lr

    eval_every: int = 25  # updates between evaluations; 0 evaluates only before and after
    eval_env: str | None = None  # further environments or tables, with commas between, each evaluated whole
    eval_tasks: int = 128  # at most this many from each held-out split; 0 evaluates nothing
    eval_samples: int = 3  # episodes of each evaluation task
    eval_temperature: float = 0.4  # 0 is greedy
    save_every: int = 10  # updates between checkpoints; 0 saves only at the end
    keep_models: Literal["last", "best", "all"] = "last"  # of those that are evaluated
    best_split: str | None = None  # the held-out split on which `best` is chosen

    engine: Literal["auto", "vllm", "transformers"] = "auto"  # auto: vLLM where it is installed and has a GPU
    precision: Literal["auto", "bf16", "fp32"] = "auto"  # of the arithmetic; auto: bf16 on a GPU
    packing: Literal["auto", "tree", "rows"] = "auto"  # tree computes shared prefixes once; auto checks it first
    micro_batch_tokens: int | None = None  # in one pass on one rank (default: what fits a GPU; on a CPU, 8192)
    gradient_checkpointing: bool = True  # keep only each layer's input, and compute the rest again
    vllm_memory: float | None = None  # the share of a GPU that vLLM takes while it is awake (default: one that fits)
    tensor_parallel: int = 1  # so many ranks of a node share one vLLM engine, each with a part of its weights
    sharding: Literal["auto", "node", "all"] = "auto"  # weights are split within each node, or over all ranks
    parallel_episodes: int = 64  # at most this many at once on one rank
    env_workers: int | None = None  # processes a rank for an isolated environment (default: by the cores, up to 8)
    env_timeout: float = 600  # seconds that such a process may take for one step, before it is replaced
    wandb: str | None = None  # also log to this Weights & Biases project
    tensorboard: bool = False  # also log to the run folder's tensorboard/

    def __post_init__(self) -> None:
        self.at_least(0, "updates", "history", "weight_decay", "lora_rank", "seed", "save_every")
        self.at_least(0, "eval_every", "eval_tasks", "eval_temperature", "warmup_updates")
        self.at_least(1, "tasks_per_update", "group_size", "max_turns", "max_new_tokens", "minibatch_turns")
        self.at_least(1, "eval_samples", "micro_batch_tokens", "parallel_episodes", "env_workers", "max_env_steps")
        self.at_least(1, "tensor_parallel")
        self.at_least(0.01, "temperature")  # vLLM silently raises a lower one
        require(0 < self.env_timeout <= 1e6, f"--env_timeout must be above 0 and at most 1e6, not {self.env_timeout}.")
        require(not 0 < self.eval_temperature < 0.01, "--eval_temperature must be 0, or at least 0.01.")
        require(0 < self.lr < math.inf, f"--lr must be above 0, not {self.lr}.")
        require(self.max_grad_norm > 0, f"--max_grad_norm must be above 0, not {self.max_grad_norm}.")
        require(self.eval_tasks or not self.eval_env, "--eval_tasks 0 evaluates nothing. Leave out --eval_env.")
        is_share = self.vllm_memory is None or 0 < self.vllm_memory < 1
        require(is_share, f"--vllm_memory must be between 0 and 1, not {self.vllm_memory}.")
        require(self.max_context > self.max_new_tokens, "--max_context must be larger than --max_new_tokens.")

    @property
    def eval_envs(self) -> list[str]:
        return [name.strip() for name in (self.eval_env or "").split(",") if name.strip()]

    @property
    def batch_tokens(self) -> int:
        """--micro_batch_tokens, also where no plan of a GPU's memory has chosen it."""
        return self.micro_batch_tokens or 8192

    @property
    def vllm_share(self) -> float:
        """The same for --vllm_memory."""
        return self.vllm_memory or 0.55

    def other_models(self) -> OtherModels:
        """Those that the method loads, so that the plan of memory and disk counts them."""
        return []

    def without_effect(self) -> dict[str, str]:
        """The settings that do nothing beside the others, each with the reason. As flags, they are refused."""
        return {"vllm_memory": "the engine is transformers."} if self.engine == "transformers" else {}

    def at_least(self, minimum: float, *names: str) -> None:
        """Refuse any of the named settings that is a number below `minimum`."""
        for name in names:
            value = getattr(self, name)
            if isinstance(value, int | float):
                require(minimum <= value < math.inf, f"--{name} must be at least {minimum}, not {value}.")


def require(condition: object, message: str) -> None:
    """Refuse bad input: the script prints the message and exits."""
    if not condition:
        raise UsageError(message)
