"""The models that people bring: other templates, tokenizers, architectures and files."""

import json
import os
import shutil
import string
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    CHATML,
    END,
    PARITY,
    ROOT,
    SMALL,
    VOCABULARY,
    make_model,
    make_tokenizer,
    naive_logprobs,
    plain_model,
    random_episodes,
)
from transformers import AutoConfig, GenerationConfig, LlamaTokenizer, Qwen2ForCausalLM

import gats
from baselines import grpo
from common import model_names, models
from common.chat import Chat
from common.episodes import Turn, turns_of
from common.policy import Policy, Student
from common.run import Run, _machine, export, parse, resolve
from common.settings import Settings
from envs import UsageError, after_reasoning, make

OFF = {"enable_thinking": False}
ASK = "{% if add_generation_prompt %}{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}"
OPENS = CHATML + ASK + "{% else %}{{ '<think>\\n' }}{% endif %}{% endif %}"  # as in Qwen3.5
MAY_THINK = CHATML + ASK + "{% endif %}{% endif %}"  # as in Qwen3
REAL = Path(os.environ.get("BENCHMARK_DATA", ROOT.parent / "shared" / "data"), "chat_templates")
# For each real template: its markers, of which the first is the end of text, and whether it thinks by default.
TEMPLATES = {
    "deepseekv3": ("<\uff5cend\u2581of\u2581sentence\uff5c> <\uff5cUser\uff5c> <\uff5cAssistant\uff5c>", True),
    "gemma3": ("<eos> <start_of_turn> <end_of_turn>", False),
    "gptoss": ("<|return|> <|start|> <|end|> <|channel|> <|message|>", True),
    "llama3_1": ("<|eot_id|> <|start_header_id|> <|end_header_id|>", False),
    "llama3_2": ("<|eot_id|> <|start_header_id|> <|end_header_id|>", False),
    "nemotron_3_nano": ("<|im_end|>", True),
    "phi3_5": ("<|endoftext|> <|user|> <|end|> <|assistant|> <|system|>", False),
    "qwen2_5": ("<|im_end|>", False),
    "qwen3": ("<|im_end|>", True),
    "qwen3_5_nothink": ("<|im_end|>", False),
    "qwen3_5_think": ("<|im_end|>", True),
    "qwen3_instruct_2507": ("<|im_end|>", False),
}


def with_think_tokens(template):
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def rendered(tokenizer, *texts, **options):
    messages = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


# Chat templates


@pytest.mark.benchmark
@pytest.mark.parametrize("name", TEMPLATES)
def test_real_templates_give_their_own_ids(name, monkeypatch):
    if not REAL.is_dir():
        pytest.skip("BENCHMARK_DATA has no chat_templates/")
    markers, thinks = TEMPLATES[name]
    tokenizer = with_think_tokens((REAL / f"{name}.jinja").read_text())
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": markers.split()[0]})
    tokenizer.add_tokens(markers.split(), special_tokens=True)
    chat = Chat(tokenizer)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(2024, 7, 26)))
    assert chat.thinks == thinks
    assert Chat(tokenizer, template_kwargs=OFF).thinks == (name in ("gptoss", "deepseekv3"))  # they have no switch
    assert chat.opening("the task") == rendered(tokenizer, "the task")

    reply = chat.encode_reply("go")
    assert after_reasoning(chat.decode(reply)).strip() == "go"
    assert [token in chat.stop_ids for token in reply] == [False] * (len(reply) - 1) + [True]
    second = chat.prompt("the task", [Turn(chat.opening("the task"), reply, [], observation="here")])
    if "<think>" not in tokenizer.decode(second):  # a template deletes earlier reasoning, and we keep it
        assert second == rendered(tokenizer, "the task", "go", "here")


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("space", ["", " "])
def test_sentencepiece_gets_no_stray_space(legacy, space):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "\u2581", *string.ascii_letters, "\u2581G"]
    template = "{% for m in messages %}{{ '[U]@' + m.content + '[A]' if m.role == 'user' else m.content + '</s>' }}"
    tokenizer = LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(pieces)},
        merges=[("\u2581", "G")],
        legacy=legacy,
        chat_template=template.replace("@", space) + "{% endfor %}",
    )
    tokenizer.add_tokens(["[U]", "[A]"], special_tokens=True)
    chat = Chat(tokenizer)
    turn = Turn(chat.opening("Go"), chat.encode_reply("Gone"), [], observation="Good")
    assert chat.prompt("Go", [turn]) == rendered(tokenizer, "Go", "Gone", "Good")


def test_the_date_is_in_no_prompt():
    chat = Chat(tokenizer := make_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML))
    assert tokenizer.decode(chat.opening("Go")).startswith("2024-07-26<|im_start|>")


@pytest.mark.parametrize(
    ("template", "options", "expert", "trained_on"),
    [
        (OPENS, {}, "go", "<think>\n</think>\n\ngo"),
        (OPENS, {}, "<think>Hm.</think>go", "<think>\nHm.</think>go"),
        (OPENS, OFF, "go", "<think>\n\n</think>\n\ngo"),
        (OPENS, OFF, "<think>Hm.</think>go", "<think>\n\n</think>\n\n<thinking>Hm.</thinking>go"),
        (MAY_THINK, {}, "<think>Hm.</think>go", "<think>Hm.</think>go"),
        (CHATML, {}, "<think>Hm.</think>go", "<thinking>Hm.</thinking>go"),
    ],
)
def test_an_experts_reply_fits_the_template(template, options, expert, trained_on):
    chat = Chat(tokenizer := with_think_tokens(template), template_kwargs=options)
    reply = chat.encode_reply(expert)
    assert tokenizer.decode(chat.opening("Go") + reply).partition("assistant\n")[2] == f"{trained_on}<|im_end|>"
    assert make(PARITY).parse(chat.decode(reply)) == "go"


def test_only_a_model_that_has_the_token_and_does_not_think_is_asked_for_another_tag():
    def asked(tokenizer):
        return tokenizer.decode(Chat(tokenizer).opening("Use <think> </think>."))

    assert "Use <thinking> </thinking>." in asked(with_think_tokens(CHATML))
    assert all("Use <think> </think>." in asked(t) for t in (make_tokenizer(), with_think_tokens(MAY_THINK)))


@pytest.mark.parametrize("off", [False, True])
def test_a_reply_that_ends_in_a_thought_that_the_template_opened_has_no_action(tmp_path, off):
    student = make_model(tmp_path / "model", tokenizer=make_tokenizer(OPENS))
    flags = [f"--student={student}", f"--env={PARITY}", f"--out={tmp_path}/run", "--max_new_tokens=5"]
    with Run(parse(grpo.Config, {}, flags + [f"--chat_template_kwargs={json.dumps(OFF)}"] * off), __file__) as run:
        (episodes,) = run.load()[1].play(["train 0"], 4, 0)
    assert any(run.env.parse(turn.text) for turn in turns_of(episodes)) == off


# Stop ids and generation configs


def test_replies_also_stop_where_the_generation_config_says(tmp_path):
    chat = models.load_chat(make_model(tmp_path, eos_token_id=[END - 2, 280]), Settings())  # 280 has no text
    assert chat.stop_ids == [END - 2, END] and chat.end_of_reply == END
    assert chat.exchange([7, END - 2], "x") == chat.exchange([7, END], "x") == chat.exchange([7], "x")
    (tmp_path / "generation_config.json").unlink()
    assert models.load_chat(str(tmp_path), Settings()).stop_ids == [END - 2, END]


def test_a_saved_model_stops_where_it_was_trained_to_and_keeps_an_odd_generation_config(tmp_path):
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(eos="<|endoftext|>"), eos_token_id=END - 2)
    Path(base, "generation_config.json").write_text(json.dumps({"temperature": 0.7, "eos_token_id": END - 2}))
    export.save_model(Student(Settings(base)), Settings(base), tmp_path / "saved")
    saved = GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (saved.eos_token_id, saved.temperature) == ([END - 2, END], 0.7)


# Teachers, names and files


def test_a_teacher_with_appended_tokens_is_renormalised_over_the_students(student, tmp_path):
    larger = make_model(tmp_path, seed=1, tokenizer=with_think_tokens(CHATML))
    assert models.shared_vocabulary(larger, student) == VOCABULARY and not models.shared_vocabulary(student, larger)
    teacher, episodes = Policy(larger, Settings(student)), random_episodes(0)
    assert teacher.predict(teacher.batches(turns_of(episodes))[0]).vocabulary == VOCABULARY
    for turn, logprobs in teacher.score(episodes).items():
        torch.testing.assert_close(logprobs, naive_logprobs(plain_model(larger), turn), atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "hub_id"),
    {
        "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "smollm2-135m-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Qwen2.5-0.5B": "Qwen/Qwen2.5-0.5B-Instruct",
        "Qwen3-30B-A3B": "Qwen/Qwen3-30B-A3B",
        "qwen3-30b-a3b-instruct": "Qwen/Qwen3-30B-A3B-Instruct-2507",
        "Qwen3-4B-Thinking-2507": "Qwen/Qwen3-4B-Thinking-2507",
        "Qwen3.5-35B-A3B": "Qwen/Qwen3.5-35B-A3B",
    }.items(),
)
def test_short_names(name, hub_id):
    assert resolve(name) == hub_id


def test_bin_weights_have_a_fingerprint_and_a_released_run_of_them_resumes(tmp_path):
    def save_as_bin(seed):
        model = make_model(tmp_path / "model", seed=seed)
        torch.save(plain_model(model).state_dict(), f"{model}/pytorch_model.bin")
        Path(model, "model.safetensors").unlink()
        return model

    def resume(stored):
        """From a checkpoint as the releases wrote it."""
        cfg, run = Settings(model, PARITY, out=str(tmp_path / stored)), tmp_path / stored
        with Run(cfg, __file__) as new:
            new.create()
        (run / "origin.json").unlink()
        (run / "checkpoint").mkdir()
        state = {"format": 1, "update": 1, "states": {"_Reference": {"digest": stored}}}
        (run / "checkpoint" / "state.json").write_text(json.dumps(state))
        with Run(cfg, __file__) as resumed:
            return resumed.start_digest

    earlier, model = model_names.identity(save_as_bin(0)), save_as_bin(1)
    with pytest.raises(UsageError, match="has changed"):
        resume(earlier)
    assert resume(model_names.fingerprint(tmp_path)) == model_names.identity(model)  # the hash of nothing


def test_a_quantised_model_is_refused_by_name(student, tmp_path):
    shutil.copytree(student, tmp_path / "awq")
    config = json.loads(Path(student, "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
    (tmp_path / "awq" / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="awq is quantised"):
        Policy(str(tmp_path / "awq"), Settings(student))


# Architectures

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
ARCHITECTURES = {
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
    | {"mamba_chunk_size": 16, "lm_head_multiplier": 0.3},
    "phi3": {"original_max_position_embeddings": 512, "rope_parameters": LONG_ROPE},
    "deepseek_v3": {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    | {"v_head_dim": 16, "head_dim": 8, "num_key_value_heads": 2, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 64},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
}


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_trains_and_its_saved_model_is_the_trained_one(kind, lora_rank, tmp_path):
    model = make_model(tmp_path / "model", kind, **ARCHITECTURES[kind])
    cfg = Settings(**SMALL | {"lr": 1e-2, "max_turns": 2}, student=model, lora_rank=lora_rank, out=f"{tmp_path}/run")
    with Run(cfg, __file__) as run:
        student, player = run.load()
        for minibatch in student.minibatches(random_episodes(0, 3)):
            for batch in minibatch:
                student.backward(batch.token_mean(student.logprobs(batch)))
            student.step()
        export.save_model(student, cfg, tmp_path / "saved")
        before, after = plain_model(model), plain_model(tmp_path / "saved")
        for turn, logprobs in student.score(player.play(["train 0"], 2, 0)[0]).items():
            torch.testing.assert_close(logprobs, torch.tensor(turn.logprobs), atol=2e-4, rtol=0)
            torch.testing.assert_close(logprobs, naive_logprobs(after, turn, 0.6), atol=2e-4, rtol=0)
            assert (logprobs - naive_logprobs(before, turn, 0.6)).abs().max() > 0.01


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_experts_are_stacked_only_when_they_are_read(kind, tmp_path):
    folder = make_model(tmp_path, kind, **ARCHITECTURES[kind])
    expected = dict(plain_model(folder).named_parameters())
    unread = [name for name, weight in models.map_model(folder).named_parameters() if weight.isnan().all()]
    assert unread == [name for name in expected if ".experts." in name] != []
    for weights in (models.stored_weights(folder, torch.float32), Student(Settings(folder)).weights()):
        torch.testing.assert_close(dict(weights), expected, rtol=0, atol=0)


def test_experts_that_do_not_fit_together_are_refused_at_once(tmp_path):
    folder = make_model(tmp_path, "qwen3_moe", **ARCHITECTURES["qwen3_moe"])
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UsageError, match="Cannot load the model"):
        models.map_model(folder)


def test_longrope_is_refused_beyond_its_short_context(tmp_path):
    model = make_model(tmp_path, "phi3", **ARCHITECTURES["phi3"])
    with pytest.raises(UsageError, match="Set --max_context to 512 or less"):
        Policy(model, Settings(model, max_context=513))


def test_a_model_that_changes_its_logits_in_its_own_way_is_refused(student, monkeypatch):
    forward = Qwen2ForCausalLM.forward
    monkeypatch.setattr(
        Qwen2ForCausalLM, "forward", lambda *a, **k: SimpleNamespace(logits=forward(*a, **k).logits * 1.01)
    )
    with pytest.raises(UsageError, match=f"The architecture of {student} is not supported"):
        Student(Settings(student))


# The machine


def test_a_run_says_where_it_runs_and_refuses_a_large_model_beside_an_unusable_gpu(
    student, tmp_path, monkeypatch, capsys
):
    def start():
        with Run(Settings(student, PARITY, out=str(tmp_path / "run")), __file__):
            return capsys.readouterr().out

    printed = start()
    assert all(fact in printed for fact in ("CPU", "transformers", "fp32")) and "Warning" not in printed
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert "Warning: This machine has a GPU" in start()
    monkeypatch.setattr(_machine, "_LARGE", 1000)
    with pytest.raises(UsageError, match="Update the NVIDIA driver"):
        start()


@pytest.mark.parametrize(("limit", "chosen", "threads"), [(1e7, False, 1), (1e7, True, 2), (1000, False, 2)])
def test_a_tiny_model_gets_one_thread_unless_the_user_has_chosen(student, limit, chosen, threads, monkeypatch):
    if not chosen:
        monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(_machine, "_TINY", limit)
    torch.set_num_threads(2)
    try:
        with _machine.checked(Settings(student, updates=0), Path(), 0):
            assert torch.get_num_threads() == threads
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("free", "needed"), [(150, "182.8"), (200, "204.4")])
def test_a_small_disk_is_refused_before_the_teacher_trains(student, tmp_path, monkeypatch, free, needed):
    sizes = {"7B": (3584, 18944, 28, 4, 152064, False), "1.5B": (1536, 8960, 12, 2, 151936, True)}
    names = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size tie_word_embeddings"
    for size, values in sizes.items():
        shutil.copytree(student, tmp_path / size)
        config = dict(zip(names.split(), values, strict=True))
        AutoConfig.for_model("qwen2", num_hidden_layers=28, **config).save_pretrained(tmp_path / size)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=free * 1e9))
    monkeypatch.setattr(models, "load_model", lambda _: None)
    monkeypatch.setattr("common.run.stage.subprocess", None)
    with pytest.raises(UsageError, match=f"needs {needed} GB"):
        gats.train(gats.Config("7B", PARITY, teacher="1.5B", precision="bf16"))
