"""Time and memory up to the first step on a file of chats, at two sizes, beside Hugging Face's
`datasets` with `tokenizers`. The peer starts with an empty cache, formats the chats without Jinja,
makes no labels and takes no step. Both use every core.

    python tests/bench/data_scale.py [MEGABYTES...]
"""

import sys
import tempfile
from pathlib import Path

from first_step import first_step, measure, write_data, write_tiny_model
from timing import report

PEER = r"""
import os, sys, tempfile
os.environ.update(HF_HUB_OFFLINE="1", USE_TORCH="0")
import datasets, pyarrow.compute, tokenizers
datasets.disable_progress_bars()
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json")
def encode(batch):
    turn = "<|im_start|>{role}\n{content}<|im_end|>\n"
    texts = ["".join(map(turn.format_map, chat)) for chat in batch["messages"]]
    return {"input_ids": [each.ids[:1024] for each in tokenizer.encode_batch_fast(texts)]}
with tempfile.TemporaryDirectory(dir=sys.argv[1]) as cache:
    rows = datasets.Dataset.from_json(sys.argv[2], cache_dir=cache)
    rows = rows.map(encode, batched=True, remove_columns="messages")
    print(pyarrow.compute.sum(pyarrow.compute.list_value_length(rows.data["input_ids"])))
"""


def chat(draw):
    turns = {"system": "Be brief.", "user": draw(1), "assistant": draw(2)}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def main(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model(Path(scratch, "model"), "SmolLM2")
        for megabytes in sizes:
            data = write_data(Path(scratch, "chats.jsonl"), megabytes, chat)
            ours = first_step(model, data)
            theirs = measure([sys.executable, "-c", PEER, model, data])
            assert f" {theirs[2].split()[-3]} tokens" in ours[2], (ours, theirs)
            what = f"First step on {megabytes:g} MB of chats"
            report(what, ours[0], "datasets", theirs[0], "s", target=2)
            report(f"{what}, memory", ours[1], "datasets", theirs[1], "MiB")


if __name__ == "__main__":
    main([*map(float, sys.argv[1:])] or [10, 100])
