"""The sampler built on vLLM, in the trainer's process. Its engine sleeps while the trainer works.

With --tensor_parallel, consecutive ranks share an engine. Each has a part of the weights and its own copy of vLLM's
scheduler, so all must add the same requests before the same step. Each still runs its own episodes: a step begins
with the ranks telling each other what they have submitted since the last.
"""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, core_model_loading

from common import models, ranks
from common.sampling import Reply
from common.settings import Settings, require

_CPU_OPTIONS: dict[str, object] = {  # a CPU serves only for tests, and has no compiled kernels
    "kv_cache_memory_bytes": 2**28,
    "block_size": 32,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
}
_SPLIT = (  # the sizes in a model's config that vLLM divides among the ranks of an engine
    "num_attention_heads",
    "linear_num_key_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
_VOCABULARY_PADDING = 64  # vLLM pads the vocabulary to a multiple of this, and divides that too


class VllmSampler:
    """Build it before the trainer: vLLM wants its share of the GPU free when it starts."""

    def __init__(self, cfg: Settings, vocabulary: int, stop_ids: list[int]) -> None:
        config = models.load_config(cfg.student)
        require(type(config) in MODEL_FOR_CAUSAL_LM_MAPPING, f"{cfg.student} is not a causal language model.")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over as tensors, in this process
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # an engine talks only within its node
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        from vllm import LLM, SamplingParams
        from vllm.distributed import get_tp_group
        from vllm.sampling_params import RequestOutputKind

        with torch.device("meta"):  # the trainer's model, without its weights
            self._model = AutoModelForCausalLM.from_config(config)
        self.stop_ids = stop_ids
        self._vocabulary = vocabulary
        self._head_rows = config.get_text_config().vocab_size
        self._llm = LLM(
            cfg.student,
            load_format="dummy",  # every wake pushes the trainer's weights
            hf_overrides=partial(_as_trained, self._model, vocabulary),
            dtype=models.compute_dtype(cfg),
            distributed_executor_backend="external_launcher" if ranks.SIZE > 1 else "uni",
            tensor_parallel_size=cfg.tensor_parallel,
            max_model_len=cfg.max_context,
            max_num_seqs=cfg.parallel_episodes * cfg.tensor_parallel,
            gpu_memory_utilization=cfg.vllm_share,
            enable_prefix_caching=True,
            logprobs_mode="processed_logprobs",  # after the temperature, as the trainer's are
            generation_config="vllm",  # ignore the checkpoint's top-k and penalties
            **({"enable_sleep_mode": True} if ranks.DEVICE.type == "cuda" else _CPU_OPTIONS),
        )
        for module in ("layerwise", "inplace"):  # only now, since building an engine resets the levels of its loggers
            logger = logging.getLogger(f"vllm.model_executor.model_loader.reload.{module}")
            logger.setLevel(logging.WARNING)  # for the filter. VLLM_LOGGING_LEVEL still decides what is printed
            logger.addFilter(_worth_showing)
        self._parameters = partial(
            SamplingParams,
            max_tokens=cfg.max_new_tokens,
            ignore_eos=True,  # stop at `stop_ids` alone, as the other sampler does
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._engine_ranks = get_tp_group().cpu_group
        self._engine_ranks.set_timeout(ranks.PATIENCE)
        self._submitted: list[tuple[str, list[int], float, int]] = []  # by this rank, since the last step
        self._futures: dict[str, Future[Reply]] = {}  # of this rank's open requests, by name
        self.sleep()

    def wake(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        torch.cuda.empty_cache()
        self._llm.wake_up(tags=["weights"])
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._convert(weights)})
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept prefixes that were computed with the old weights.")
        torch.cuda.empty_cache()
        self._llm.wake_up(tags=["kv_cache"])

    def submit(self, episode: int, prompt: list[int], temperature: float, seed: int) -> Future[Reply]:
        name = f"{ranks.RANK}/{episode}"
        self._submitted.append((name, prompt, temperature, seed))
        return self._futures.setdefault(name, Future())

    def step(self) -> bool:
        self._add_requests(is_done=False)
        return self._step_engine()

    def serve_others(self) -> None:
        while not self._add_requests(is_done=True):
            self._step_engine()

    def release(self, episode: int) -> None:
        pass  # the prefix cache evicts by itself

    def sleep(self) -> None:
        self._llm.sleep(level=2)  # drops the weights too

    def close(self) -> None:
        torch.cuda.empty_cache()
        self._llm.wake_up()  # shutting down frees the engine's memory, which it must hold for that
        self._llm.llm_engine.engine_core.shutdown()  # this also destroys the trainer's process group

    def _add_requests(self, is_done: bool) -> bool:
        """Those of all the engine's ranks, in rank order. Returns whether all these ranks are done."""
        news = ranks.gather((self._submitted, is_done), self._engine_ranks)
        self._submitted = []
        for requests, _ in news:
            for name, prompt, temperature, seed in requests:
                parameters = self._parameters(temperature=temperature, seed=seed, stop_token_ids=self.stop_ids)
                self._llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, parameters)
        return all(done for _, done in news)

    def _step_engine(self) -> bool:
        if not self._llm.llm_engine.has_unfinished_requests():
            return False
        for output in self._llm.llm_engine.step():
            if output.request_id not in self._futures:  # it is another rank's
                continue
            reply = output.outputs[0]
            logprobs = [options[token].logprob for token, options in zip(reply.token_ids, reply.logprobs, strict=True)]
            self._futures.pop(output.request_id).set_result((list(reply.token_ids), logprobs))
        return True

    def _convert(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """vLLM reads the names and shapes of a checkpoint, in which experts, for example, are not fused."""
        for name, weight in weights:
            is_embedding_or_head = any(part in name for part in ("embed", "lm_head", "wte"))
            if is_embedding_or_head and weight.shape[:1] == (self._head_rows,):
                weight = weight[: self._vocabulary]  # so that no id without text is sampled
            yield from core_model_loading.revert_weight_conversion(self._model, {name: weight}).items()


def tensor_parallel_sizes(config: PreTrainedConfig, ranks_a_node: int) -> list[int]:
    """The values of --tensor_parallel with which vLLM can run this model, from the smallest up."""
    config = config.get_text_config()
    divided = [getattr(config, name, None) for name in _SPLIT]
    largest = math.gcd(ranks_a_node, _VOCABULARY_PADDING, *(size for size in divided if isinstance(size, int)))
    kv_heads = getattr(config, "num_key_value_heads", None) or 1  # too few to divide are repeated on several ranks
    sizes = [size for size in range(1, largest + 1) if largest % size == 0]
    return [size for size in sizes if kv_heads % size == 0 or size % kv_heads == 0]


def check_tensor_parallel(cfg: Settings, config: PreTrainedConfig, ranks_a_node: int) -> None:
    """`config` is the student's, and `cfg.engine` is no longer `auto`."""
    flag = f"--tensor_parallel {cfg.tensor_parallel}"
    require(
        cfg.tensor_parallel == 1 or cfg.engine == "vllm",
        f"{flag} needs vLLM, but the engine is {cfg.engine}. Give --engine vllm, or --tensor_parallel 1.",
    )
    sizes = tensor_parallel_sizes(config, ranks_a_node)
    require(
        cfg.tensor_parallel in sizes,
        f"{flag} must be a power of two that divides the ranks of a node ({ranks_a_node}), and the heads and MLP "
        f"widths of {cfg.student}. Use {' or '.join(map(str, sizes))}.",
    )


def _as_trained(model: torch.nn.Module, vocabulary: int, config: PreTrainedConfig) -> PreTrainedConfig:
    """The engine runs the trainer's class, which may be a checkpoint's text model alone, and is never quantised."""
    config = config if hasattr(model.config, "text_config") else config.get_text_config()
    config.architectures = [type(model).__name__]
    config.get_text_config().update({"vocab_size": vocabulary, "quantization_config": None})
    vars(config).pop("quantization_config", None)  # some models ask only whether it is there
    return config


def _worth_showing(log: logging.LogRecord) -> bool:
    """vLLM only warns of weights that it was not given, and would sample with random ones. Rotary tables need none."""
    require("not loaded" not in log.msg, f"This student needs --engine transformers. vLLM says: {log.getMessage()}")
    layer = log.getMessage().removesuffix(": Failed to load weights")
    return not layer.endswith(("RotaryEmbedding", "ParallelLMHead"))  # a tied head gets the embedding's
