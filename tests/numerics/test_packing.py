"""Packing changes no result."""

import random
from pathlib import Path

import pytest

from numerics import kit


@pytest.mark.parametrize("seed", range(3))
def test_packed_samples_score_as_they_do_alone(seed):
    longest = random.Random(seed).randint(20, 300)
    kit.write_samples(Path("held.jsonl"), 30, seed, longest)
    for batch in (1, 30):
        kit.train(eval_data="held.jsonl", steps=1, lr=0, batch=batch, out=batch)
    alone, packed = (kit.column("eval_loss", str(batch))[-1] for batch in (1, 30))
    assert packed == pytest.approx(alone, rel=1e-5)
