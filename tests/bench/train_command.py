"""All that ddtrain does around its steps, beside transformers and PEFT, through the commands.

    python tests/bench/train_command.py [SHAPE...]

A step is one short sample. Starts are timed from the command, with the files in the page cache.
Both sides save an f32 adapter and AdamW's state. The peer generates with its adapter merged.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import llamas
from timing import report, seconds

THREADS = len(os.sched_getaffinity(0))
PROMPT = "Write a very long story about a dragon."
ANSWER_TOKENS = {"smollm2-135m": 128, "llama-3.2-1b": 32}
PEER = "transformers + PEFT"


def load_base(work):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(THREADS)
    return AutoModelForCausalLM.from_pretrained(work / "model", dtype=torch.bfloat16)


def mark(name):
    print(name, time.monotonic(), flush=True)


def peer_train(work):
    """Resumes if there is a checkpoint, and otherwise leaves one."""
    import torch
    from peft import LoraConfig, PeftModel, get_peft_model

    saved = work / "theirs"
    if resumes := saved.exists():
        model = PeftModel.from_pretrained(load_base(work), saved, is_trainable=True)
    else:
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = get_peft_model(load_base(work), lora)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], fused=True)
    if resumes:
        optimizer.load_state_dict(torch.load(saved / "optimizer.pt"))
    mark("loaded")
    (row,) = llamas.read_lines(work / "one")
    batch = {key: torch.tensor([values]) for key, values in row.items()}
    model.train()(**batch, use_cache=False).loss.backward()
    optimizer.step()
    mark("stepped")
    if not resumes:
        model.save_pretrained(saved)
        torch.save(optimizer.state_dict(), saved / "optimizer.pt")
        mark("written")
        for path in saved.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        mark("synced")


def peer_generate(work, count):
    import torch
    from peft import PeftModel
    from transformers import AutoTokenizer

    model = PeftModel.from_pretrained(load_base(work), work / "ours")
    turns = [{"role": "user", "content": PROMPT}]
    prompt = AutoTokenizer.from_pretrained(work / "model").apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt"
    )

    def answer(tokens, **options):
        model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options)

    with torch.inference_mode():
        answer(1)
        mark("first")
        model = model.merge_and_unload()
        mark("merged")
        answer(1)
        mark("one")
        answer(1 + int(count))
        mark("all")


def peer_marks(task, *arguments):
    """Seconds from the start of its process."""
    start = time.monotonic()
    result = subprocess.run([sys.executable, __file__, task, *arguments], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    lines = map(str.split, result.stdout.decode().splitlines())
    return {name: float(at) - start for name, at in lines}


def our_training(work, steps):
    """When each step ended and how long it took, and when all was saved. Step 2 is saved too."""
    flags = {"model": work / "model", "data": work / "one", "out": work / "ours", "steps": steps}
    flags["save-every"] = 2
    command = ["ddtrain", "--device=cpu", *(f"--{name}={value}" for name, value in flags.items())]
    start, ends = time.monotonic(), []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        for line in child.stdout:
            if line.startswith(b"step ") or b"the adapter is in" in line:
                ends.append(time.monotonic() - start)
    assert child.returncode == 0
    return ends, [step["seconds"] for step in llamas.read_lines(work / "ours/metrics.jsonl")]


def compare_training(shape, work):
    (work / "one").write_text((work / "short").read_text().splitlines()[0])
    ends, lengths = our_training(work, 4)
    theirs = peer_marks("--train", work)
    assert (work / "ours/checkpoints/step-00000002.ckpt").exists()
    rows = {
        "Loading": (ends[0] - lengths[0], theirs["loaded"]),
        "Time to the end of step 1": (ends[0], theirs["stepped"]),
        "Training's pause for a checkpoint": (
            ends[2] - ends[1] - lengths[2],
            theirs["written"] - theirs["stepped"],
        ),
        "A checkpoint, until it is on the disk": (
            ends[-1] - ends[-2],
            theirs["synced"] - theirs["stepped"],
        ),
        "Resuming, to the end of a step": (
            our_training(work, 5)[0][0],
            peer_marks("--train", work)["stepped"],
        ),
    }
    for what, (ours, peer) in rows.items():
        report(f"{what}, {shape}", ours, PEER, peer, "s", 2)


def compare_generation(shape, work):
    count = ANSWER_TOKENS[shape]
    command = ["ddtrain", "generate", "--device=cpu", f"--prompt={PROMPT}"]
    command += [f"--model={work / 'model'}", f"--adapter={work / 'ours'}"]
    first = min(seconds([*command, "--max-tokens=1"]) for _ in range(2))
    start = time.monotonic()
    answer = subprocess.check_output([*command, f"--max-tokens={1 + count}"])
    rate = count / (time.monotonic() - start - first)
    if not llamas.SHAPES[shape]:  # only the real model knows how to end early
        assert answer != subprocess.check_output([*command, f"--max-tokens={count}"])
    theirs = peer_marks("--generate", work, str(count))
    their_rate = count / (theirs["all"] - 2 * theirs["one"] + theirs["merged"])
    report(f"ddtrain generate, first token, {shape}", first, PEER, theirs["first"], "s", 2)
    report(f"ddtrain generate, {shape}", rate, PEER, their_rate, "tokens/s", 2)


def main(arguments):
    tasks = {"--train": peer_train, "--generate": peer_generate}
    if arguments and arguments[0] in tasks:
        return tasks[arguments[0]](Path(arguments[1]), *arguments[2:])
    for shape in arguments or ANSWER_TOKENS:
        with tempfile.TemporaryDirectory(dir=os.environ["DD_WORK"]) as folder:
            llamas.prepare(shape, folder, document_tokens=2, samples=1)
            os.sync()
            compare_training(shape, Path(folder))
            compare_generation(shape, Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
