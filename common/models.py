"""Loading Hugging Face causal chat models and their tokenizers."""

import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from jinja2 import TemplateError
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.utils import logging

from common import ranks
from common.chat import Chat
from common.settings import Settings, require
from envs import UsageError


def context_limit(name: str) -> int | None:
    return getattr(load_config(name).get_text_config(), "max_position_embeddings", None)


def compute_dtype(cfg: Settings) -> torch.dtype:
    bf16 = cfg.precision == "bf16" or (cfg.precision == "auto" and ranks.DEVICE.type == "cuda")
    return torch.bfloat16 if bf16 else torch.float32


def load_config(name: str) -> Any:
    with _loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    load_config(name)  # its message for a missing model is the clearer one
    with _loading(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_generation_config(name: str) -> Any:
    with _loading(name), suppress(OSError):  # the file is optional
        return GenerationConfig.from_pretrained(name)
    return GenerationConfig.from_model_config(load_config(name))


def load_chat(name: str, cfg: Settings) -> Chat:
    """A model's chat format, or that of --chat_template. Replies also stop where its generation config says."""
    tokenizer = load_tokenizer(name)
    if cfg.chat_template and Path(cfg.chat_template).is_file():
        tokenizer.chat_template = Path(cfg.chat_template).read_text(encoding="utf-8-sig")
    elif cfg.chat_template:
        tokenizer.chat_template = load_tokenizer(cfg.chat_template).chat_template
    fix = "Use its chat or instruct version, or give the student a --chat_template."
    require(tokenizer.chat_template, f"{cfg.chat_template or name} has no chat template. {fix}")
    declared = load_generation_config(name).eos_token_id  # one id, a list or None
    if isinstance(declared, int):
        declared = [declared]
    stop_ids = [token for token in declared or [] if token < len(tokenizer)]
    try:
        return Chat(tokenizer, template_kwargs=cfg.chat_template_kwargs, stop_ids=stop_ids)
    except TemplateError as error:
        raise UsageError(f"The chat template of {cfg.chat_template or name} does not render: {error}") from None


def load_model(name: str, dtype: torch.dtype | str = "auto", kind: Any = AutoModelForCausalLM) -> PreTrainedModel:
    """Whole, on the CPU. What every rank loads goes through `map_model` instead."""
    logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and packed batches have many
    quantised = f"{name} is quantised, and cannot be trained or score replies. Use its unquantised version."
    with _loading(name):
        try:
            options = {"dtype": dtype, "trust_remote_code": False, "output_loading_info": True}
            model, report = kind.from_pretrained(name, **options)
        except Exception:  # each kind of quantisation wants a package or a device of its own
            require(not getattr(load_config(name), "quantization_config", None), quantised)
            raise
    require(not getattr(model, "is_quantized", False), quantised)  # some kinds are dequantised as they load
    require(not report["missing_keys"], f"{name} lacks weights, such as {sorted(report['missing_keys'])[:3]}.")
    return model.requires_grad_(False)


def map_model(name: str) -> PreTrainedModel:
    """A model that takes no host memory: its weights are mapped from its files. Get each one's values from `read`.

    A file has a matrix for each expert, and transformers stacks them as it loads, which would give every rank its own
    copy of nearly the whole model. So the stacking is put off until `read`, and until then the experts are NaN.
    """
    convert = WeightConverter.convert
    readers: dict[str, Callable[[], Tensor]] = {}

    def put_off(converter: WeightConverter, first_name: str, **options: Any) -> dict[str, Tensor]:
        if ".experts." not in first_name or options["hf_quantizer"]:
            return convert(converter, first_name, **options)
        mapped = converter.materialize_tensors()
        options["model"] = weakref.proxy(options["model"])  # or a cycle would keep the model's memory from being freed

        def stack(device: torch.device) -> dict[str, Tensor]:
            converter.collected_tensors = {key: [part.to(device) for part in parts] for key, parts in mapped.items()}
            return convert(converter, first_name, **options)

        placeholders = {}
        for target, empty in stack(torch.device("meta")).items():
            placeholders[target] = torch.tensor(torch.nan, dtype=empty.dtype).expand(empty.shape)
            readers[target] = partial(lambda target: stack(ranks.DEVICE)[target], target)
        return placeholders

    with patch.object(WeightConverter, "convert", put_off):
        model = load_model(name)
    for target, reader in readers.items():
        vars(model.get_parameter(target))["reader"] = reader
    return model


def read(weight: Tensor) -> Tensor:
    """The values of a parameter of `map_model`. Read each only once."""
    reader = vars(weight).pop("reader", None)
    return reader() if reader else weight.data


def stored_weights(name: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """For a sampler: a model's weights on the device, one at a time."""
    for weight_name, weight in map_model(name).named_parameters():
        yield weight_name, rounded(weight_name, read(weight), dtype)


def rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight on the device, in `dtype`. To bf16 it is rounded stochastically, so it is right on average.

    A published model's weights are bf16 numbers, and a young adapter moves them by far less than the step to the next
    one. Rounding to the nearest would undo that. The draws depend only on `name`, so ranks, samplers and resumed runs
    all get the same result.
    """
    weight = weight.to(ranks.DEVICE)
    if dtype != torch.bfloat16 or weight.dtype == torch.bfloat16:
        return weight.to(dtype)
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    bits = torch.randint(2**16, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)
    bits += weight.float().view(torch.int32)
    bits &= -(2**16)  # a bf16 number is the upper 16 bits of an fp32 one
    return bits.view(torch.float32).to(dtype)


def vocabulary_size(name: str, tokenizer: Any) -> int:
    """How many ids can be sampled and scored.

    Heads are often padded past the tokenizer, and differently within one family (Qwen2.5: 151,936 and 152,064 rows).
    Those rows have no text, so samplers, student and teacher all leave them out.
    """
    return min(len(tokenizer), load_config(name).get_text_config().vocab_size)


def shared_vocabulary(teacher: str, student: str) -> int | None:
    """The student's `vocabulary_size`, if each of its ids means the same to the teacher, which may have more."""
    of_teacher = load_tokenizer(teacher)
    of_student = load_tokenizer(student)
    size = vocabulary_size(student, of_student)
    same_ids = of_student.get_vocab().items() <= of_teacher.get_vocab().items()
    return size if same_ids and size <= vocabulary_size(teacher, of_teacher) else None


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        fix = "Give a hub id that you can reach, a model's folder, a run folder, or a short name such as Qwen2.5-7B."
        raise UsageError(f"Cannot load the model {name}: {cause}\n{fix}") from None
