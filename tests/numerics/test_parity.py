"""ddtrain beside transformers and PEFT."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from harness import run
from numerics import kit

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ODD = {"hidden_size": 35, "intermediate_size": 53, "head_dim": 10, "num_key_value_heads": 1}
STEPS, WARMUP, LR = 6, 2, 0.003
SCHEDULES = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def base_model(folder="model"):
    torch.set_num_threads(1)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def new_adapter(folder, **lora):
    """With a random B, since A has no gradient while B is zero."""
    torch.manual_seed(0)
    lora = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **lora}
    model = get_peft_model(base_model(), LoraConfig(init_lora_weights=False, **lora))
    model.save_pretrained(folder)
    return model


def mean_loss(model, rows):
    total = count = 0
    for row in rows:
        logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        labels = torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += (labels != -100).sum()
    return total / count


def train_with_peft(model, rows, schedule="cosine", weight_decay=0, clip=1):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=weight_decay)
    losses, norms = [], []
    for step in range(STEPS):
        decay = SCHEDULES[schedule]((step - WARMUP) / (STEPS - WARMUP))
        optimizer.param_groups[0]["lr"] = LR * ((step + 1) / WARMUP if step < WARMUP else decay)
        loss = mean_loss(model, rows)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(weights, clip or math.inf).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("theirs")
    return losses, norms


def train_ours(rows, **options):
    kit.train(init_adapter="start", steps=STEPS, warmup=WARMUP, lr=LR, batch=len(rows), **options)


@pytest.mark.parametrize(
    ("model", "lora", "optimizer"),
    [
        pytest.param({}, {}, {"clip": 0.3}, id="tied"),
        pytest.param(
            {"tie_word_embeddings": False, "rope_scaling": LLAMA3_ROPE, "shards": 3},
            {"target_modules": ["q_proj", "v_proj", "down_proj"]},
            {"schedule": "linear", "weight_decay": 2},
            id="sharded, with RoPE as transformers 4 spells it",
        ),
        pytest.param(
            {"rope_theta": None, "rope_parameters": {**LLAMA3_ROPE, "rope_theta": 90.0}},
            {"target_modules": r".*\.(k|up)_proj", "use_rslora": True},
            {"schedule": "constant", "clip": 0},
            id="RoPE as transformers 5 spells it",
        ),
        pytest.param(
            {**ODD, "num_attention_heads": 5, "attention_bias": True, "mlp_bias": True},
            {"r": 3},
            {},
            id="odd sizes and biases",
        ),
        pytest.param({"stored": np.float16, "num_key_value_heads": 4}, {}, {}, id="f16, no GQA"),
    ],
)
def test_f32_training_equals_pefts(model, lora, optimizer):
    Path("model/model.safetensors").unlink()
    kit.write_model(Path("model"), **model)
    rows = kit.write_samples(Path("data.jsonl"), 5, longest=330)
    losses, norms = train_with_peft(new_adapter("start", **lora), rows, **optimizer)
    train_ours(rows, threads=2, **optimizer)

    np.testing.assert_allclose(kit.column("loss"), losses, rtol=1e-5)
    np.testing.assert_allclose(kit.column("grad_norm"), norms, rtol=1e-4)
    assert kit.adapter_distance(kit.adapter(), kit.adapter("theirs")) < 1e-4
    assert kit.adapter_distance(kit.adapter(), kit.adapter("start")) > 1e-2


@pytest.mark.parametrize("instructions", ["ALL", "AVX2", "SSE41"])
def test_bf16_is_close_to_pefts_f32_with_or_without_bf16_instructions(instructions):
    rows = kit.write_samples(Path("data.jsonl"), 5, longest=200)
    losses, norms = train_with_peft(new_adapter("start"), rows)
    train_ours(rows, dtype=None, env={"ONEDNN_MAX_CPU_ISA": instructions})
    np.testing.assert_allclose(kit.column("loss"), losses, rtol=5e-3)
    np.testing.assert_allclose(kit.column("grad_norm"), norms, rtol=5e-2)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("bf16", 5e-3)])
def test_samples_that_share_a_system_prompt_train_as_in_peft(dtype, tolerance):
    Path("model/model.safetensors").unlink()
    kit.write_model(Path("model"), **ODD, num_attention_heads=5)
    rows = kit.write_samples(Path("data.jsonl"), 9, longest=120, start=[3, 1, 4, 1, 5] * 29)
    losses, norms = train_with_peft(new_adapter("start", r=3), rows)
    train_ours(rows, dtype=dtype, threads=3)
    np.testing.assert_allclose(kit.column("loss"), losses, rtol=tolerance)
    np.testing.assert_allclose(kit.column("grad_norm"), norms, rtol=10 * tolerance)


def test_peft_loads_the_adapter_and_finds_the_same_held_out_loss():
    rows = kit.write_samples(Path("held.jsonl"), 7, seed=1)
    kit.train(eval_data="held.jsonl", steps=30, dropout=0.1, alpha=20.5, targets="attention,gate")
    before, after = kit.metrics()[0]["initial_eval_loss"], kit.metrics()[-1]["eval_loss"]
    assert before == pytest.approx(mean_loss(base_model(), rows).item(), rel=1e-5)
    tuned = PeftModel.from_pretrained(base_model(), "out")
    assert after == pytest.approx(mean_loss(tuned, rows).item(), rel=1e-5)
    assert after < 0.95 * before


def test_a_new_adapter_starts_as_pefts_does():
    kit.train(steps=1, lr=0)
    for name, tensor in kit.adapter().items():
        bound = 0 if "lora_B" in name else tensor.shape[1] ** -0.5
        assert np.abs(tensor).max() == pytest.approx(bound, rel=0.02)
        assert tensor.std() == pytest.approx(bound / 3**0.5, rel=0.1)


@pytest.mark.parametrize("length", [9, 700])
def test_generate_gives_the_greedy_answer_of_transformers(length):
    kit.write_model(Path("model"), vocab_size=97, tie_word_embeddings=False)
    model = new_adapter("start")
    prompt = ("The quick brown fox. " * 40)[:length]
    tokenizer = PreTrainedTokenizerFast(tokenizer_file="model/tokenizer.json")
    ids = torch.tensor([tokenizer.encode(prompt)])
    answer = model.generate(ids, max_new_tokens=40, do_sample=False)[0, length:].tolist()
    assert len(set(answer)) > 3
    options = {"model": "model", "adapter": "start", "chat_format": "raw", "dtype": "f32"}
    ours = run(*kit.command("generate", prompt=prompt, max_tokens=40, **options)).stdout
    assert ours == tokenizer.decode(answer).removesuffix("<end>") + "\n"


def test_the_real_model_scores_and_answers_as_in_transformers():
    """One step makes so small an adapter that careless bf16 rounding would lose most of it."""
    name = os.environ["DD_MODEL"]
    rows = [{"input_ids": list(range(first, first + 40))} for first in (1000, 5000)]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    kit.train(model=name, steps=1, dtype=None, lr=None, eval_data="data.jsonl")
    model = PeftModel.from_pretrained(base_model(name), "out")
    with torch.no_grad():
        theirs = mean_loss(model, [{**row, "labels": row["input_ids"]} for row in rows]).item()
    assert kit.metrics()[0]["eval_loss"] == pytest.approx(theirs, rel=5e-3)
    assert theirs < kit.metrics()[0]["initial_eval_loss"]

    asking = kit.command("generate", model=name, prompt="What is the capital of France?")
    assert run(*asking).stdout == "The capital of France is Paris.\n"


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern is not supported"),
        ({"target_modules": ["lm_head"]}, "cannot adapt 'lm_head'"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1]}, "layers.0.self_attn.q_proj"),
    ],
)
def test_a_kind_of_adapter_that_we_do_not_compute_is_refused_by_name(lora, cause):
    kit.write_model(Path("model"), tie_word_embeddings=False)
    new_adapter("start", **lora)
    assert cause in kit.train(init_adapter="start", status=1).stderr
