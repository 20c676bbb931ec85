"""Scripts that know nothing of ddlaunch, on hosts whose interfaces differ."""

import re

from ssh_lab import environment

# Each script ends with os._exit, since Gloo's threads can abort an interpreter as it closes.
SPAWNING = """
import os, torch, torch.distributed as dist, torch.multiprocessing as mp

def work(local):
    rank = 2 * int(os.environ["RANK"]) + local
    dist.init_process_group("gloo", rank=rank, world_size=2 * int(os.environ["WORLD_SIZE"]))
    across = [dist.new_group([k, k + 2]) for k in (0, 1)][local]
    within, _ = dist.new_subgroups(2)
    sums = []
    for group in (None, across, within):
        value = torch.tensor([10 ** rank])
        dist.all_reduce(value, group=group)
        sums.append(value.item())
    print(f"result {rank} {sums}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)

if __name__ == "__main__":
    mp.spawn(work, nprocs=2)
"""

HUGGING_FACE = """
import os, torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

config = LlamaConfig(vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
                     num_attention_heads=2)
rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(k, k + 6)) for k in range(8)]
arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", num_train_epochs=1,
                              per_device_train_batch_size=2, learning_rate=0.1, report_to=[],
                              save_strategy="no", disable_tqdm=True)
model = LlamaForCausalLM(config)
before = model.lm_head.weight.sum().item()
steps = Trainer(model, arguments, train_dataset=rows).train().global_step
after = model.lm_head.weight.sum().item()
print("result trainer", steps, before != after, after)

accelerator = Accelerator(cpu=True)
line, loader = accelerator.prepare(torch.nn.Linear(1, 1, bias=False),
                                   torch.utils.data.DataLoader(torch.tensor([[1.0], [3.0]])))
for batch in loader:
    accelerator.backward(line(batch).sum())
    print("result accelerate", accelerator.gather(batch).tolist(), line.module.weight.grad.item())
accelerator.wait_for_everyone()
os._exit(0)
"""

LIGHTNING = """
import lightning, os, torch

class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

model = Line()
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=1,
                            barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([1.0, 3.0])))
print("result", trainer.global_rank, trainer.global_step, model.weight.item())
trainer.strategy.barrier()
os._exit(0)
"""


def results(cluster, script):
    (cluster.workdir / "train.py").write_text(script)
    command = ["ddlaunch", "-w", "node[1-2]", "--env", "OMP_NUM_THREADS", "train.py"]
    result = cluster.run(*command, env=environment(OMP_NUM_THREADS="1"), timeout=600)
    return sorted(re.findall(r"result (.*?)(?=result|\n)", result.stdout))


def test_workers_from_mp_spawn_form_a_group_and_subgroups(cluster):
    assert results(cluster, SPAWNING) == [
        "0 [1111, 101, 11]",
        "1 [1111, 1010, 11]",
        "2 [1111, 101, 1100]",
        "3 [1111, 1010, 1100]",
    ]


def test_hugging_faces_trainer_and_accelerate_share_out_the_data(cluster):
    *accelerate, first, second = results(cluster, HUGGING_FACE)
    assert first == second and first.startswith("trainer 2 True ")
    assert accelerate == 2 * ["accelerate [[1.0], [3.0]] 2.0"]


def test_lightning_averages_the_nodes_gradients(cluster):
    assert results(cluster, LIGHTNING) == ["0 1 -2.0", "1 1 -2.0"]
