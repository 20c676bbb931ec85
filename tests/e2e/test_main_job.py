"""The job that all of this is for: real training across hosts whose interfaces all differ."""

import json
import os

import pytest

from harness import TESTS

MODEL = os.environ["DD_MODEL"]

DDP = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([[rank + 1.0]])).sum().backward()
print("gradient", model.module.weight.grad.item())
dist.barrier()
if rank == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("a bad batch")
dist.barrier()
dist.destroy_process_group()
"""


def peft_loss(adapter, rows):
    """The mean loss on the answers, each with its end-of-turn token, as PEFT computes it."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    # AutoTokenizer would drop the file's rule that splits digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, adapter).eval()
    total = count = 0
    for row in rows:
        question = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
        encoded = tokenizer(prompt + row["answer"] + "<|im_end|>", return_offsets_mapping=True)
        ids = torch.tensor([encoded.input_ids])
        is_answer = torch.tensor([[end > len(prompt) for _, end in encoded.offset_mapping]])
        with torch.no_grad():
            loss = model(input_ids=ids, labels=ids.where(is_answer, -100)).loss.item()
        total += loss * is_answer.sum().item()
        count += is_answer.sum().item()
    return total / count


def test_ddtrain_learns_on_three_hosts_and_peft_computes_the_same_loss(cluster):
    examples = map(json.loads, (TESTS.parent / "examples/ddlaunch.jsonl").read_text().splitlines())
    rows = [{"question": row["prompt"], "answer": row["completion"]} for row in examples]
    for name, part in (("held.jsonl", rows[-4:]), ("train.jsonl", rows[:-4])):
        (cluster.workdir / name).write_text("".join(json.dumps(row) + "\n" for row in part))
    (cluster.workdir / "hosts").write_text("node[1-3]\n")
    command = f"""ddlaunch -H hosts ddtrain --device cpu --threads 1 --model {MODEL}
        --data train.jsonl --prompt-field question --response-field answer --eval-data held.jsonl
        --steps 4 --batch 6 --lr 1e-3 --out run"""
    cluster.run(*command.split(), timeout=600)
    lines = (cluster.workdir / "run/metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    assert metrics[-1]["eval_loss"] < metrics[0]["initial_eval_loss"] - 0.2
    expected = peft_loss(cluster.workdir / "run", rows[-4:])
    assert metrics[-1]["eval_loss"] == pytest.approx(expected, rel=0.01)  # ours is in bf16


def test_an_unmodified_ddp_script_runs_and_its_real_failure_is_blamed_rightly(cluster):
    (cluster.workdir / "train.py").write_text(DDP)
    result = cluster.run("ddlaunch", "-w", "node[1-3]", "--max-restarts", "1", "train.py")
    assert result.stdout.count("gradient 2.0\n") == 6
    assert "first cause: rank 1 on node2 exited with code 1\n" in result.stderr
    assert "ValueError: a bad batch" in result.stderr.partition("the end of rank 1's output")[2]
