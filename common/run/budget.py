"""What a run needs of its GPUs, hosts and disk, from its models' configs alone. docs/plan.md has the assumptions.

`estimate` also chooses the settings that were left to it, and `remedies` finds flags with which a run would fit.
All sizes are in bytes.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from common import logits, model_names, models, placement, vllm_sampler
from common.run import files, places
from common.settings import Settings, require
from envs import UsageError, class_of, needs_of

GIB = 2**30
ERROR = 0.15  # the tests hold the tensors that are counted here within this share of a run's on fake CUDA tensors
_MICRO_BATCHES = (32768, 16384, 8192, 4096, 2048)  # beyond the first, packing gains nothing more
_OPENING = 4096  # assumed: tokens of a first prompt, where nothing else limits them
_PROCESS = 4 * GIB  # assumed: the host RAM of one rank, with torch, CUDA's libraries and vLLM
_GROWING = "its cache and activations"  # transformers' cache grows with the episodes, which may stay far shorter

Items = dict[str, float]  # bytes, by what takes them


@dataclass(frozen=True)
class Machine:
    gpus: int
    gpu_bytes: float
    gpus_per_node: int = 8
    host_bytes: float = math.inf  # of one node

    @property
    def local_gpus(self) -> int:
        return min(self.gpus, self.gpus_per_node)

    @property
    def reserve(self) -> float:
        """Assumed, for all that is no tensor: CUDA's context, NCCL's buffers, vLLM's graphs, and fragmentation."""
        return 2 * GIB + 0.04 * self.gpu_bytes


@dataclass(frozen=True)
class Shape:
    """A model's sizes, in numbers and not in bytes."""

    config: Any  # of its text model, or of the first layer if they differ
    parameters: int
    root: int  # those outside the layers: the embedding and the head
    head: int
    layer: int  # those of the largest layer
    experts: int  # those of all experts
    active: int  # those of the layers that one token meets
    features: int  # the inputs and outputs of the widest layer's matrices, for one token
    recurrent: int  # and what transformers' own linear attention adds to those in training
    lora: int  # the parameters of an adapter of rank 1
    layers: int
    width: int
    kv_heads: int
    kv_cache: int  # one token's keys and values in all layers
    queries: int  # and its queries

    def flops(self, tokens: float, reply_tokens: float, pairs: float) -> float:
        """Of a forward pass, in which so many `pairs` of a query and a key meet."""
        return 2 * self.active * tokens + 2 * self.head * reply_tokens + 4 * self.queries * pairs


_Others = list[tuple[str, str, Shape]]  # each model's name, use and shape


@dataclass
class Need:
    """One limit that a run must keep to."""

    what: str
    needed: float
    available: float
    error: float  # by which `needed` may be too high


@dataclass
class Plan:
    """The items are those of one GPU. What is `held` counts towards both peaks."""

    chosen: dict[str, Any]  # the settings that depend on the machine, given or chosen
    longest_turn: int  # in tokens
    held: Items = field(default_factory=dict)
    training: Items = field(default_factory=dict)
    rollout: Items = field(default_factory=dict)
    needs: dict[str, Need] = field(default_factory=dict)  # train, rollout, host, and vllm
    cached_tokens: int = 0  # that one vLLM engine has room for

    @property
    def held_tensors(self) -> float:
        return sum(self.held.values())

    @property
    def training_tensors(self) -> float:
        return self.held_tensors + sum(self.training.values())

    def shortfalls(self, beyond_error: bool = False) -> list[str]:
        return [
            f"{need.what} needs {need.needed / GIB:.1f} GiB, and has {need.available / GIB:.1f}."
            for need in self.needs.values()
            if need.needed - (need.error if beyond_error else 0) > need.available
        ]


# Models


def base_of(name: str) -> str:
    """The folder or hub id that has a model's config. An adapter is not merged, since its base has the same."""
    model = model_names.resolve(name)
    if not Path(model, "adapter_config.json").is_file():
        return model
    base = files.read_json(Path(model, "adapter_config.json")).get("base_model_name_or_path")
    require(base, f"The adapter {model} names no model. Set base_model_name_or_path in adapter_config.json.")
    return base_of(places.relocated(str(base), Path(model)))


def shape_of(name: str) -> Shape:
    return _shape(base_of(name))


@cache
def _shape(name: str) -> Shape:
    config = models.load_config(name)
    try:
        with torch.device("meta"):  # no weight is read or made
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError:
        raise UsageError(f"{name} is not a causal language model.") from None
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        text = text.per_layer_config[0]
    kinds = model._no_split_modules or ()
    named = {name: module for name, module in model.named_modules() if type(module).__name__ in kinds}
    layers = [module for name, module in named.items() if not name.startswith(tuple(f"{outer}." for outer in named))]
    sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
    experts = active = lora = widest = 0
    for layer in layers:
        features = 0
        for weight_name, weight in layer.named_parameters():
            if weight.ndim == 2:
                features += sum(weight.shape)
                lora += sum(weight.shape)
                active += weight.numel()
            elif weight.ndim == 3 and "experts" in weight_name:  # (experts, out, in)
                used = _most(text, "num_experts_per_tok") or len(weight)
                features += used * sum(weight.shape[1:])
                active += used * weight[0].numel()
                experts += weight.numel()
        widest = max(widest, features)

    heads = _most(text, "num_attention_heads") or 1
    kv_heads = _most(text, "num_key_value_heads") or heads
    embedding = model.get_input_embeddings().weight  # (vocabulary, width)
    head_width = _most(text, "head_dim") or embedding.shape[1] // heads
    types = getattr(text, "layer_types", None) or []
    attending = len(layers) - sum(kind in ("linear_attention", "mamba", "conv") for kind in types)
    return Shape(
        text,
        parameters=model.num_parameters(),
        root=max(model.num_parameters() - sum(sizes), embedding.numel()),  # layers may share weights
        head=embedding.numel(),
        layer=max(sizes, default=0),
        experts=experts,
        active=active,
        features=widest,
        recurrent=48 * _most(text, "linear_num_value_heads") * _most(text, "linear_value_head_dim"),
        lora=lora,
        layers=len(layers),
        width=embedding.shape[1],
        kv_heads=kv_heads,
        kv_cache=2 * attending * kv_heads * head_width,
        queries=attending * heads * head_width,
    )


def _most(config: Any, name: str) -> int:
    """A size in a config, which may list one for each layer, or 0."""
    size = getattr(config, name, None) or 0
    return max(size) if isinstance(size, list) else size


def other_shapes(cfg: Settings) -> _Others:
    """Of `cfg.other_models`. One that cannot be read is left out: loading it will say why, if the run needs it."""
    shapes: _Others = []
    for name, use in cfg.other_models():
        with suppress(UsageError):
            shapes.append((name, use, shape_of(name)))
    return shapes


# Memory


def longest_turn(cfg: Settings) -> int:
    """In tokens. An environment asks for a context that holds whole episodes, which a window on them does not fill."""
    context, whole_history = needs_of(cfg.env, cfg.env_args)
    if cfg.history == "all" or whole_history or not context:
        return cfg.max_context
    observation = context // class_of(cfg.env).max_turns
    return min(_OPENING + (cfg.history + 1) * (observation + cfg.max_new_tokens), cfg.max_context)


def estimate(cfg: Settings, machine: Machine) -> Plan:
    """At the longest lengths that `cfg` allows. What is left open is chosen so that it fits with room for the error."""
    student = shape_of(cfg.student)
    others = other_shapes(cfg)
    longest = longest_turn(cfg)
    shardings = [cfg.sharding]
    if cfg.sharding == "auto":  # within a node, no weight crosses the network in a pass
        shardings = ["node", "all"] if machine.gpus > machine.gpus_per_node else ["all"]
    sizes = [size for size in _MICRO_BATCHES if size >= min(longest, 8192)]  # a longer row goes alone anyway
    for sharding in shardings:
        for size in [cfg.micro_batch_tokens] if cfg.micro_batch_tokens else sizes:
            plan = Plan({"sharding": sharding, "micro_batch_tokens": size}, longest)
            _add_training(plan, cfg, machine, student, others)
            _add_rollout(plan, cfg, machine, student, others)
            _add_host(plan, cfg, machine, student)
            if not plan.shortfalls() and (1 + ERROR) * plan.training_tensors + machine.reserve <= machine.gpu_bytes:
                return plan
    return plan


def _add_training(plan: Plan, cfg: Settings, machine: Machine, student: Shape, others: _Others) -> None:
    shards = machine.local_gpus if plan.chosen["sharding"] == "node" else machine.gpus
    number = _number_bytes(cfg)
    trained = student.lora * cfg.lora_rank or student.parameters  # these are fp32
    weights = (4 * trained + (number * student.parameters if cfg.lora_rank else 0)) / shards
    scorers = []  # the models that make forward passes, each with whether it is sharded
    if "lr" not in cfg.without_effect():  # otherwise the script only samples, and loads no trainer
        plan.held["the student's weights"] = weights
        scorers.append((student, shards > 1))
    if cfg.updates:
        plan.held["AdamW's moments"] = 8 * trained / shards
        plan.training["gradients"] = 4 * trained / shards
    for name, use, shape in others:
        if use == "ema":
            plan.held["the moving average"] = weights
            scorers.append((shape, shards > 1))
        elif use == "state":
            plan.held["the method's state"] = plan.held.get("the method's state", 0) + 4 * trained / shards
            plan.training["what it computes from that"] = 4 * trained / shards
        elif use == "embedder":
            plan.held[f"{name}, the embedder"] = number * shape.parameters
        elif use in ("frozen", "trained"):
            parts = shards if shape.parameters > placement.REPLICATE_UP_TO else 1
            plan.held[f"{name}, frozen"] = number * shape.parameters / parts
            scorers.append((shape, parts > 1))
    error = machine.reserve / 2
    if scorers:
        size = plan.chosen["micro_batch_tokens"]
        usual = max(_moments_of_a_pass(cfg, scorers, size), key=_total)
        longest = max(_moments_of_a_pass(cfg, scorers, max(size, plan.longest_turn)), key=_total)
        error += ERROR * (plan.training_tensors + _total(usual)) + _total(longest) - _total(usual)  # it may never come
        plan.training |= longest
    plan.needs["train"] = Need("Training", plan.training_tensors + machine.reserve, machine.gpu_bytes, error)


def _moments_of_a_pass(cfg: Settings, scorers: list[tuple[Shape, bool]], tokens: int) -> list[Items]:
    """Those at which a micro-batch may take the most. The student is the first of the `scorers`."""
    number = _number_bytes(cfg)
    (student, student_is_sharded), *teachers = scorers
    in_chunk, per_logit = (2, 30) if teachers else (1, 14)  # models and bytes: of a whole KL, or of log-probabilities
    vocabulary = student.head // student.width
    chunk = per_logit * min(logits.CHUNK_TOKENS * vocabulary, logits.CHUNK_LOGITS["cuda"] // in_chunk)
    moments: list[Items] = []
    for shape, is_sharded in scorers:  # a forward pass without gradients
        gathered = number * (shape.root + 3 * shape.layer) if is_sharded else 0
        activations = max(chunk, number * tokens * shape.features)
        moments.append({"a scoring model's gathered weights": gathered, "its activations": activations})
    if not cfg.updates:
        return moments

    gradient = 0 if cfg.lora_rank else number  # bytes for a weight's gradient, as the backward pass makes it
    summed = 0 if cfg.lora_rank else 4  # and as it is summed, over chunks or ranks
    if student_is_sharded:  # the root is gathered throughout, and two layers are at a time
        root = number * (student.root + sum(shape.head for shape, is_sharded in teachers if is_sharded))
        layers = (2 * number + gradient + summed) * student.layer
    else:  # autocast keeps a copy of each fp32 weight
        root = gradient * student.parameters
        layers = summed * student.layer
    layer = number * tokens * (student.features + student.recurrent)  # its factors are fitted to runs on fake tensors
    if cfg.gradient_checkpointing:
        kept: Items = {"each layer's input": number * tokens * student.width * student.layers}
    else:
        kept = {"each layer's activations": 1.4 * layer * (student.layers - 1)}
    at_head: Items = {"the head's gradient": summed * student.head, "a chunk of logits": chunk}
    in_layer: Items = {"the head's gradient": gradient * student.head}
    in_layer["one layer's activations, with gradients"] = 5 / 3 * layer
    at_end: Items = {"the embedding's and the head's gradients": (gradient + summed) * student.root}
    return [
        *moments,
        {"gathered weights": root} | kept | at_head,
        {"gathered weights": root + layers} | kept | in_layer,
        {"gathered weights": root} | at_end,
    ]


def _add_rollout(plan: Plan, cfg: Settings, machine: Machine, student: Shape, others: _Others) -> None:
    number = _number_bytes(cfg)
    moments: list[Items] = []
    # Those on transformers, each with the length of an episode. An auxiliary model's prompts are assumed.
    samplers = [
        (shape, min(_OPENING + cfg.max_new_tokens, cfg.max_context)) for _, use, shape in others if use == "sampler"
    ]
    if cfg.engine == "transformers":
        samplers.append((student, plan.longest_turn))
    else:
        weights = number * student.parameters / cfg.tensor_parallel
        workspace = GIB + number * 16384 * student.features / cfg.tensor_parallel  # assumed: its longest step
        token = max(number * student.kv_cache / min(cfg.tensor_parallel, student.kv_heads), 1)
        least = weights + workspace + token * cfg.max_context  # with less, vLLM does not start
        # The usual share, or more where that would hold under four long turns, or less where the rest needs it.
        wanted = max(cfg.vllm_share * machine.gpu_bytes, least + 3 * token * plan.longest_turn)
        room = machine.gpu_bytes - 1.5 * machine.reserve - plan.held_tensors
        percent = max(round(100 * min(wanted, room) / machine.gpu_bytes), math.ceil(100 * least / machine.gpu_bytes))
        plan.chosen["vllm_memory"] = cfg.vllm_memory or percent / 100
        share = plan.chosen["vllm_memory"] * machine.gpu_bytes
        plan.cached_tokens = int(max(share - weights - workspace, 0) / token)
        plan.needs["vllm"] = Need("Within --vllm_memory, vLLM", least, share, workspace)
        in_transit = 2 * number * max(student.head, student.layer)  # before the cache wakes
        moments += [{"vLLM's share": share}, {"vLLM's weights": weights, "weights in transit": in_transit}]
    episodes = min(cfg.parallel_episodes, math.ceil(cfg.tasks_per_update * cfg.group_size / machine.gpus))
    for shape, length in samplers:
        tokens = max(plan.chosen["micro_batch_tokens"], length)
        growing = number * (episodes * length * shape.kv_cache + tokens * shape.features)
        moments.append({"a sampler's weights": number * shape.parameters, _GROWING: growing})
    plan.rollout = max(moments, key=_total)
    needed = plan.held_tensors + _total(plan.rollout) + machine.reserve
    error = ERROR * plan.held_tensors + plan.rollout.get(_GROWING, 0) + machine.reserve / 2
    plan.needs["rollout"] = Need("Rolling out", needed, machine.gpu_bytes, error)


def _add_host(plan: Plan, cfg: Settings, machine: Machine, student: Shape) -> None:
    """Files of weights are mapped, so they count for nothing. Rank 0 gathers the trained model, to write it."""
    processes = machine.local_gpus * _PROCESS
    numbers = student.parameters + 2 / 3 * student.experts  # two of an expert's three matrices are copied, to part them
    export = _stored_bytes(cfg) * numbers if cfg.updates else 0
    plan.needs["host"] = Need("In its RAM, a node", processes + export, machine.host_bytes, processes)


def _total(items: Items) -> float:
    return sum(items.values())


def _number_bytes(cfg: Settings) -> int:
    return 4 if cfg.precision == "fp32" else 2  # on a GPU, auto is bf16


def _stored_bytes(cfg: Settings) -> int:
    """For a number of a trained model."""
    return 4 if cfg.lora_rank else _number_bytes(cfg)


# Disk


def disk_bytes(cfg: Settings) -> tuple[int, int]:
    """What a run's weights take at its peak, and once it has finished. Logs are not counted."""
    if not cfg.updates:
        return 0, 0
    student = shape_of(cfg.student)
    copies = 3 + sum(use in ("ema", "state") for _, use in cfg.other_models())  # with AdamW's two moments, in fp32
    checkpoint = 4 * copies * (student.lora * cfg.lora_rank or student.parameters)
    model = _stored_bytes(cfg) * student.parameters
    evaluations = math.ceil(cfg.updates / (cfg.eval_every or cfg.updates))
    others = model * {"last": 0, "best": min(evaluations, 3), "all": evaluations}[cfg.keep_models]
    saves_twice = 0 < cfg.save_every < cfg.updates  # a checkpoint is removed only once the next is whole
    return max(checkpoint + model, 2 * checkpoint if saves_twice else 0) + others, checkpoint + model + others


# What would fit


def remedies(cfg: Settings, machine: Machine) -> list[str]:
    """Up to three sets of flags with which the run fits. Those that leave its results as they are come first."""
    values: dict[str, list[Any]] = {"vllm_memory": [None], "micro_batch_tokens": [None], "sharding": ["auto"]}
    values |= {"gradient_checkpointing": [True], "tensor_parallel": _engine_sizes(cfg, machine)}
    if _GROWING in estimate(cfg, machine).rollout:
        values["parallel_episodes"] = [16, 4]
    if not (cfg.out and files.is_run(Path(cfg.out).expanduser())):  # these cannot change on a resume
        values |= {"lora_rank": [32], "max_context": [cfg.max_context // part for part in (2, 4, 8)]}
        values["precision"] = ["bf16"] if cfg.precision == "fp32" else []
    candidates: list[dict[str, Any]] = [{}]
    for name, options in values.items():
        new = [value for value in options if value != getattr(cfg, name)]
        candidates += [changes | {name: value} for value in new for changes in candidates]

    found: list[dict[str, Any]] = []
    for changes in sorted(
        candidates[1:], key=lambda changes: (len(changes.keys() - files.FREE_SETTINGS), len(changes))
    ):
        if changes.get("max_context", math.inf) < 2 * cfg.max_new_tokens:
            changes["max_new_tokens"] = changes["max_context"] // 2
        if len(found) == 3 or any(earlier.keys() <= changes.keys() for earlier in found):
            continue
        with suppress(UsageError):  # replies of no tokens, say
            plan = estimate(replace(cfg, **changes), machine)
            if not plan.shortfalls():
                found.append({name: plan.chosen.get(name, value) for name, value in changes.items()})
    return [as_flags(changes) for changes in found]


def as_flags(settings: dict[str, Any]) -> str:
    return " ".join(f"--{name} {str(value).lower()}" for name, value in settings.items())


def refusal(cfg: Settings, machine: Machine, shortfalls: list[str]) -> str:
    """Why the run does not fit, and what would make it."""
    fixes = remedies(cfg, machine)
    for gpus in (machine.gpus * 2**doublings for doublings in (1, 2, 3, 4)):
        if not estimate(cfg, replace(machine, gpus=gpus)).shortfalls():
            fixes.append(f"{gpus} GPUs")
            break
    lines = [f"The run of {cfg.student} does not fit {machine.gpus} GPUs of {machine.gpu_bytes / GIB:.0f} GiB."]
    lines += shortfalls
    largest, size = max(estimate(cfg, machine).held.items(), key=lambda item: item[1], default=("", 0))
    if largest.endswith(", frozen"):
        lines.append(f"Each GPU holds {size / GIB:.0f} GiB of {largest}. A teacher can be on a server: --teacher_url.")
    if not fixes:
        return "\n".join([*lines, "No flag makes it fit. Take a smaller model."])
    if any("--lora_rank" in fix or "--max_context" in fix for fix in fixes):
        lines.append("Below, --lora_rank and shorter limits change what is learnt.")
    return "\n".join([*lines, "It would fit with any one of these:", *(f"  {fix}" for fix in fixes)])


def smallest_engine(cfg: Settings, machine: Machine) -> int:
    """The least --tensor_parallel with which the run fits, or 1."""
    for size in _engine_sizes(cfg, machine):
        if not estimate(replace(cfg, tensor_parallel=size), machine).shortfalls():
            return size
    return 1


def _engine_sizes(cfg: Settings, machine: Machine) -> list[int]:
    if cfg.engine == "transformers":
        return [1]
    return vllm_sampler.tensor_parallel_sizes(shape_of(cfg.student).config, machine.local_gpus)
