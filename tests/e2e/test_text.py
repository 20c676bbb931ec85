"""Users' text stays text on every way to a rank, and a node's text cannot drive the terminal."""

import os
import random
import re

import pytest

from harness import run
from odd_text import check_a_launch, odd_name, odd_text
from ssh_lab import environment

ESCAPES = "\033]0;title\a \033[2J \u009b2J"


def test_text_reaches_a_rank_here(tmp_path):
    for seed in range(8):
        check_a_launch(seed, tmp_path, lambda *words: run("ddlaunch", "--no-python", *words))


@pytest.mark.parametrize(
    ("way", "shell", "flags"),
    [
        ("libssh", "bash", []),
        ("system", "tcsh", []),
        ("libssh", "bash", ["--setup", "true"]),
    ],
)
def test_text_reaches_a_rank_over_ssh(lab, way, shell, flags):
    def launch(*words):
        return lab.run("ddlaunch", "-w", "node1", *flags, *words, env=environment(DDLAUNCH_SSH=way))

    lab.login_shell("node1", shell)
    for seed in range(4):
        check_a_launch(f"{way}{flags}{seed}", lab.dir, launch)


def test_names_of_files_survive_sync_and_pull(lab):
    chance = random.Random(1)
    project = lab.cluster.home("ws") / odd_name(chance)
    files = {f"{odd_name(chance)}/{odd_name(chance)}": str(k) for k in range(30)}
    for name, text in files.items():
        (project / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (project / "in" / name).write_text(text)
    out = f"-{odd_name(chance)}"
    launch = ["ddlaunch", "-w", "node1", "--sync", "--pull", out, "cp", "-r", "--", "in", out]
    lab.run("env", "-C", os.path.expanduser("~root/") + project.name, *launch, errors="replace")
    pulled = (path for path in (project / out).rglob("*") if path.is_file())
    assert {str(path.relative_to(project / out)): path.read_text() for path in pulled} == files


def test_a_script_named_like_an_option_is_a_script(tmp_path):
    (tmp_path / "-c.py").write_text("import sys; print(sys.argv)")
    assert run("ddlaunch", "--", "-c.py", "-x", cwd=tmp_path).stdout == "['-c.py', '-x']\n"


@pytest.mark.parametrize("program", ["ddlaunch", "ddsh"])
def test_ssh_is_given_only_plain_names_of_hosts_and_users(tmp_path, program):
    (tmp_path / "ssh").write_text('#!/bin/sh\nprintf "%s\\0" "$@" >"$0.$$"; exit 255\n')
    (tmp_path / "ssh").chmod(0o755)
    env = environment(PATH=f"{tmp_path}:{os.environ['PATH']}")
    chance = random.Random(2)
    for _ in range(40):
        odd = odd_text(chance, 2)
        for flags in ["-w", f"n{odd}"], ["-w", odd], ["-w", f"{odd}@n"], ["-l", odd, "-w", "n"]:
            run(program, *flags, "true", status=None, env=env, cwd=tmp_path, errors="replace")
    calls = [path.read_text().split("\0") for path in tmp_path.glob("ssh.*")]
    assert len(calls) > 5
    for words in calls:
        user = words[words.index("-l") + 1] if "-l" in words else "none"
        assert re.fullmatch(r"[\w.+][\w.+-]*", words[words.index("--") + 1], re.ASCII)
        assert re.fullmatch(r"[\w.+@\\][\w.+@\\-]*", user, re.ASCII)


def test_a_nodes_escapes_are_taken_out_of_all_that_ddlaunch_says(lab):
    def says(*words):
        result = lab.run("ddlaunch", *words, status=None)
        own = re.sub(r"(?m)^\[node1:0\] .*", "", result.stdout + result.stderr)
        assert "title" in own and not re.search("[\033\a\u009b]", own), own

    (lab.dir / "odd").write_text(ESCAPES)
    says("-w", "node1", "sh", "-c", "cat odd >&2; exit 1")
    says("-w", "node1", "--name", "odd", "--setup", "cat odd; false", "true")
    for command in ["status", "odd"], ["status", "--json", "odd"], ["attach", "odd"]:
        says(*command)
    says("-w", "node1", "--dry-run", "--setup", "NCCL_X=$(cat odd); export NCCL_X", "true")
    says("doctor", "-w", "node1", "--setup", "cat odd; false")
    link = 'mkdir -p out; ln -s / "out/$(cat "$0")"'
    says("-w", "node1", "--workdir", "~", "--pull", "out", "sh", "-c", link, lab.dir / "odd")
    (lab.cluster.home("node1") / ".bashrc").write_text(f"cat {lab.dir}/odd; exit 1")
    says("-w", "node1", "true")
