"""ddlaunch status in a real terminal of 80 by 24."""

import re
import tempfile

import pytest

from harness import run, wait_until
from watch_kit import H100, Job, with_gpus

BEATS = """
[ $RANK = $1 ] && echo "rank $RANK is process $$"
for step in $(seq $2); do
  echo "step=$step busy_us=$((RANK == $1 ? 900000 : 500000))" > "$DDLAUNCH_HEARTBEAT"; sleep 1
done
exec sleep 600"""


@pytest.fixture
def watch():
    """Starts `status --watch` under tmux, and gives a function that reads its screen."""
    with tempfile.TemporaryDirectory() as folder:
        tmux = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket"]

        def start(job, **env):
            window = ["new-session", "-d", "-x", "80", "-y", "24", "-c", job.folder]
            command = [*job.via, "ddlaunch", "status", "--watch", job.name]
            run(*tmux, *window, *command, env={**job.env, "LC_ALL": "C.UTF-8", **env})
            return lambda *flags: run(*tmux, "capture-pane", "-p", "-J", *flags).stdout

        yield start
        run(*tmux, "kill-server", status=None)


def picture_with(screen, pattern):
    picture = wait_until(lambda: re.search(rf"(?s).*{pattern}.*", screen()), pattern)[0]
    print(picture)
    assert picture.startswith("job job: running\n")
    assert max(map(len, picture.splitlines())) <= 80
    return picture


def test_four_ranks_get_a_row_each_and_the_odd_one_stands_out(tmp_path, watch):
    env = with_gpus(tmp_path, f"2 {H100}; 1 {H100}, temperature.gpu=86; 1 {H100}")
    flags = ["--nproc-per-node", 4, "--no-python"]
    with Job(tmp_path, *flags, "sh", "-c", BEATS, "-", 2, 600, env=env) as job:
        picture = picture_with(watch(job), "35C +▁")
    assert re.search(r"\n! +2 \S+ +2 running +\d+ +\d+% +[▄-█]+ +86C +█+\n", picture)
    assert len(re.findall(r"\n +[013] \S+ +[013] running .* 35C +▁+(?=\n)", picture)) == 3
    assert "step time: " in picture and "is at 86 C" in picture


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_warned_row_is_red_unless_no_color_is_set(tmp_path, watch, no_color):
    with Job(tmp_path, "--nproc-per-node", 2, "--no-python", "sh", "-c", BEATS, "-", 1, 1) as job:
        job.stop_rank(1)
        screen = watch(job, NO_COLOR=no_color)
        picture_with(screen, "\n! +1 ")
        assert ("\033[31m" in screen("-e")) == (not no_color)


def test_256_ranks_fold_around_the_one_with_a_warning(cluster, watch):
    (cluster.workdir / "hosts").write_text("node1 slots=128\nnode[2-3] slots=64")
    flags = ["-H", "hosts", "sh", "-c", BEATS, "-", 150, 1]
    with Job(cluster.workdir, *flags, via=cluster.command()) as job:
        job.stop_rank(150)
        picture = picture_with(watch(job), "is stopped")
        assert len(job.status()["ranks"]) == 256
    rows = re.findall(r"\n([ !]) *([\d-]+) (node\d) +- (\w+)", picture)
    assert [row[:3] for row in rows] == [
        (" ", "0-127", "node1"),
        (" ", "128-149", "node2"),
        ("!", "150", "node2"),
        (" ", "151-191", "node2"),
        (" ", "192-255", "node3"),
    ]
    assert rows[2][3] == "stopped"
