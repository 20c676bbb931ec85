"""ddtrain's Wan beside diffusers and PEFT, with the same noise and timesteps."""

import bisect
import re

import pytest
import torch

from numerics.kit import column, metrics
from wan import kit

BOTH = pytest.mark.parametrize("i2v", [False, True], ids=["t2v", "i2v"])


def set_up(i2v, targets=kit.ATTENTION, sizes=kit.SIZES, rank=4, **changes):
    model = kit.make_transformer(i2v, **changes)
    model.save_pretrained("model/transformer", max_shard_size="200KB" if i2v else "10GB")
    kit.write_clips("clips", sizes, i2v, model.config.text_dim)
    kit.add_adapter(model, "start", targets, rank)
    return model, kit.read_clips("clips")


def compare(expected, bound, **options):
    loss, gradients, said = kit.first_gradients(init_adapter="start", **options)
    off = abs(loss / expected[0] - 1), kit.distance(gradients, expected[1])
    print(f"relative errors: loss {off[0]:.1e}, worst gradient {off[1]:.1e}")
    assert max(off) < bound
    return said


@BOTH
@pytest.mark.parametrize(
    ("targets", "changes", "objective"),
    [
        (kit.ATTENTION, {}, {}),
        (kit.EVERYTHING, {"attention_head_dim": 128}, {"timesteps": "uniform", "shift": 5}),
        (["attn1.to_k", "attn2.to_v", "ffn.net.2"], {"attention_head_dim": 14}, {"shift": 1}),
    ],
    ids=["attention", "everything", "some"],
)
def test_loss_and_gradients_equal_theirs_in_f32(i2v, targets, changes, objective):
    model, clips = set_up(i2v, targets, **changes)
    compare(kit.their_gradients(model, clips, **objective), 1e-4, **objective)


def compare_in_bf16(model, clips, **options):
    exact = kit.their_gradients(model, clips)
    theirs = kit.distance(kit.their_gradients(kit.in_bf16(model), clips)[1], exact[1])
    print(f"diffusers' own worst gradient in bf16: {theirs:.1e}")
    compare(exact, min(0.05, 1.5 * theirs), dtype="bf16", **options)


@BOTH
def test_bf16_is_about_as_close_to_f32_as_theirs_is(i2v):
    compare_in_bf16(*set_up(i2v, kit.EVERYTHING))


@BOTH
def test_one_block_of_the_real_width(i2v):
    real = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "text_dim": 4096}
    model, clips = set_up(i2v, sizes=[(3, 24, 40)], rank=32, num_layers=1, **real)
    compare(kit.their_gradients(model, clips), 1e-4)
    compare_in_bf16(model, clips)


def test_less_memory_means_more_recomputation_and_the_same_gradients():
    model, clips = set_up(True, kit.EVERYTHING, sizes=[(4, 32, 32), (1, 4, 4)], num_layers=4)
    expected = kit.their_gradients(model, clips)
    said = compare(expected, 1e-4)
    planned = int(re.search(r"(\d+) MiB planned", said)[1])
    assert " 0 of 4 layers recomputed" in said
    assert " 1 of 4 layers recomputed" in compare(expected, 1e-4, max_memory=planned / 1024)

    def refusal(kib):
        options = {"init_adapter": "start", "steps": 1, "out": f"out-{kib}", "status": None}
        result = kit.train(max_memory=kib / 2**20, **options)
        return result.stderr if result.returncode else ""

    least = bisect.bisect(range(planned * 1024), False, lo=1024, key=lambda kib: not refusal(kib))
    assert "ddprepare --max-pixels" in refusal(least - 1)
    assert " 3 of 4 layers recomputed" in compare(expected, 1e-4, max_memory=least / 2**20)


def test_several_steps_and_the_held_out_loss_follow_adamw():
    model, clips = set_up(False)
    kit.write_clips("held", seed=1)
    held = kit.read_clips("held")
    before = kit.held_out_loss(model, held)
    weights = kit.adapter_weights(model).values()
    optimizer = torch.optim.AdamW(weights, lr=0.003, weight_decay=0)
    losses = []
    for step in range(1, 5):
        optimizer.zero_grad()
        loss = kit.mean_loss(model, clips, kit.step_key(step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        losses.append(loss.item())
    kit.train(init_adapter="start", eval_data="held", steps=4, warmup=0, schedule="constant")
    assert column("loss") == pytest.approx(losses, rel=1e-4)
    assert column("tokens") == [sum(f * h * w // 4 for f, h, w in kit.SIZES)] * 4
    assert metrics()[0]["initial_eval_loss"] == pytest.approx(before, rel=1e-5)
    assert metrics()[-1]["eval_loss"] == pytest.approx(kit.held_out_loss(model, held), rel=1e-4)


def test_the_noise_is_standard_normal():
    noise = kit.normals(kit.step_key(1), 200_000)
    assert abs(noise.mean()) < 0.01
    assert (noise**2).mean() == pytest.approx(1, abs=0.01)
    assert (noise**4).mean() == pytest.approx(3, abs=0.1)
