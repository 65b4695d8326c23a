"""Writing a trained student: as a Hugging Face folder, as a PEFT folder, and as the models of --keep_models."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, GenerationConfig

from common import models, ranks
from common.placement import whole
from common.policy import Student
from common.settings import Settings

_Evaluations = dict[int, dict[str, Any]]  # by update and split


def save_model(student: Student, cfg: Settings, path: Path) -> None:
    """`cfg.student` must be the folder or hub id that the student was loaded from. All ranks must call it."""
    dtype = torch.float32 if cfg.lora_rank else models.compute_dtype(cfg)  # bf16 would round a young adapter away
    weights = {name: weight.cpu() for name, weight in student.weights(dtype) if ranks.RANK == 0}
    if ranks.RANK == 0:
        plain = models.map_model(cfg.student)
        for name, weight in plain.named_parameters():
            weight.data = weights[name]
        stop_ids = models.load_chat(cfg.student, cfg).stop_ids
        plain.generation_config.eos_token_id = stop_ids if len(stop_ids) > 1 else stop_ids[0]
        write_model(plain, student.tokenizer, path)
    ranks.barrier()


def save_adapter(student: Student, base: str, path: Path) -> None:
    """For `PeftModel.from_pretrained` and vLLM. `base` is the model that it names. All ranks must call it."""
    trained = {name: whole(weight.detach()).cpu() for name, weight in student.parameters.items()}
    if ranks.RANK == 0:
        decoder = _published_decoder(student.model)
        weights = {}
        layers = set()
        for name, weight in trained.items():  # such as model.layers.0.mlp.up_proj.lora_A.default.weight
            layer, matrix, _, _ = name.rsplit(".", 3)
            if decoder:
                layer = f"{decoder}.{layer.partition('.')[2]}"
            weights[f"base_model.model.{layer}.{matrix}.weight"] = weight
            layers.add(layer)
        config = copy(student.model.peft_config["default"])
        config.target_modules = sorted(layers)
        config.base_model_name_or_path = base
        config.task_type = "CAUSAL_LM"
        config.inference_mode = True
        config.save_pretrained(str(path))
        save_file(weights, path / "adapter_model.safetensors")
        student.tokenizer.save_pretrained(path)
    ranks.barrier()


def keep_models(student: Student, cfg: Settings, run: Path, evaluations: _Evaluations, update: int, saved: int) -> None:
    """Bring `models/` into line with the evaluations. `saved` is the checkpoint's update. All ranks must call it."""
    wanted = set(evaluations) - {0}
    if cfg.best_split:  # a resume may come back to the best as of the checkpoint
        wanted &= {best(cfg, evaluations, update), best(cfg, evaluations, saved)}
    if update in wanted and not ranks.broadcast((run / f"models/update-{update}").is_dir()):
        with in_place(run, f"models/update-{update}") as draft:
            save_model(student, cfg, draft)
    if ranks.RANK == 0:
        for path in run.glob("models/update-*"):  # remove those that were beaten, or taken back by a resume
            number = path.name.removeprefix("update-")
            if number.isdecimal() and (int(number) > update or int(number) in evaluations.keys() - wanted):
                shutil.rmtree(path)


def best(cfg: Settings, evaluations: _Evaluations, until: int) -> int | None:
    """The update with the highest mean reward, which for most environments is success. The earliest wins a tie."""
    rewards = {update: splits[str(cfg.best_split)]["reward"] for update, splits in evaluations.items() if update}
    return max(sorted(update for update in rewards if update <= until), key=rewards.__getitem__, default=None)


@contextmanager
def in_place(run: Path, name: str) -> Iterator[Path]:
    """A folder to write a model into, which becomes `name` only once it is whole."""
    draft = run / "checkpoint" / "draft"
    if ranks.RANK == 0:
        shutil.rmtree(draft, ignore_errors=True)
    yield draft
    if ranks.RANK == 0:
        shutil.rmtree(run / name, ignore_errors=True)
        (run / name).parent.mkdir(exist_ok=True)
        draft.rename(run / name)


def write_model(model: Any, tokenizer: Any, path: Path) -> None:
    generation = model.generation_config
    model.generation_config = GenerationConfig()  # `save_pretrained` would refuse some generation configs that load
    model.save_pretrained(path)
    generation.to_json_file(path / "generation_config.json")
    tokenizer.save_pretrained(path)


def _published_decoder(model: Any) -> str | None:
    """If `model` is the text part of one with a vision tower (Qwen3.5), the name of its decoder in there."""
    config = models.load_config(model.name_or_path)
    if type(config) is type(model.config):
        return None
    with torch.device("meta"):
        published = AutoModelForImageTextToText.from_config(config)
    return next(name for name, module in published.named_modules() if isinstance(module, type(model.model)))
