"""Tokenizing a file of text rows: ddtrain up to its first step, beside a script that only reads the
rows and gives them to `tokenizers`, in its fastest call. Both use every core.

    python tests/bench/tokenize_speed.py [MEGABYTES...]
"""

import sys
import tempfile
from pathlib import Path

from first_step import first_step, measure, write_data, write_tiny_model
from timing import report

PEER = """
import itertools, json, sys, tokenizers
tokenizer, total = tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json"), 0
texts = (json.loads(line)["text"] for line in open(sys.argv[2]))
while batch := list(itertools.islice(texts, 1000)):
    total += sum(min(len(each) + 1, 1024) for each in tokenizer.encode_batch_fast(batch))
print(total)
"""


def compare(name, model, data, megabytes):
    ours, _, we_said = min(first_step(model, data) for _ in range(2))
    theirs, _, they_said = min(measure([sys.executable, "-c", PEER, model, data]) for _ in range(2))
    assert f" {they_said.split()[0]} tokens" in we_said, (we_said, they_said)
    report(f"Tokenizing {megabytes:g} MB for {name}", ours, "tokenizers", theirs, "s", target=2)


def main(sizes):
    with tempfile.TemporaryDirectory() as scratch:
        names = ("SmolLM2", "Llama 3")
        models = {name: write_tiny_model(Path(scratch, name), name) for name in names}
        for megabytes in sizes:
            data = write_data(Path(scratch, "rows"), megabytes, lambda draw: {"text": draw(4)})
            for name, model in models.items():
                compare(name, model, data, megabytes)


if __name__ == "__main__":
    main([*map(float, sys.argv[1:])] or [2, 20])
