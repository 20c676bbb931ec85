"""Tokenizing speed, ours beside `tokenizers`, on one thread each and in CPU time.

    python tests/bench/tokenize_speed.py [FILE...]

A file's lines are the texts. Without files: Python's standard library as code, and Python's manual
as prose. Every run starts with a fresh tokenizer, so no cache is warm.
"""

import os
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

os.environ["TOKENIZERS_PARALLELISM"] = "false"
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tokenizers import Tokenizer  # noqa: E402

from data.kit import Driver, smol_folder, write_llama_tokenizer  # noqa: E402

RUNS = 3


def corpora():
    if files := sys.argv[1:]:
        return {Path(name).name: Path(name).read_text().splitlines() for name in files}
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return {"code": [path.read_text() for path in modules], "prose": [*topics.values()]}


def ours(folder, texts):
    with Driver() as driver:
        answer = driver("encode", model=folder, texts=texts, timed=True)
    return answer["seconds"], answer["tokens"]


def theirs(folder, texts):
    """The call without offsets, which is their fastest. Ours always gives them."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = time.process_time()
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return time.process_time() - start, sum(map(len, encodings))


def compare(model, folder, corpus, texts):
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    our_time, our_count = min(ours(folder, texts) for _ in range(RUNS))
    their_time, their_count = min(theirs(folder, texts) for _ in range(RUNS))
    assert our_count == their_count
    print(
        f"{model:8} {corpus:14} {megabytes:6.1f} {megabytes / our_time:10.1f} "
        f"{megabytes / their_time:16.1f} {their_time / our_time:6.1f}x"
    )


def main():
    print(f"{'model':8} {'text':14} {'MB':>6} {'ours MB/s':>10} {'tokenizers MB/s':>16}   ratio")
    with tempfile.TemporaryDirectory() as scratch:
        models = {"SmolLM2": smol_folder(), "Llama 3": write_llama_tokenizer(Path(scratch))}
        for model, folder in models.items():
            for corpus, texts in corpora().items():
                compare(model, folder, corpus, texts)


if __name__ == "__main__":
    main()
