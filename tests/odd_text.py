"""Seeded text that some shell, ssh, srun or docker would take for more than text."""

import os
import random

PIECES = [
    *"'\"\\ \t\n%,:;=#!~*?&|<>()[]{}@^-+.a",
    *("$(touch ran)", "`touch ran`", "; touch ran;", "$HOME", "${PATH}", "$$", "%h", "%j", "%s%n"),
    *("--", "-oProxyCommand=touch", "--privileged", ",readonly", '","', "é한", "\udcff"),
]
# The rank writes what it was given to a file that it finds by an odd name.
DUMP = 'printf "%s\\0" "$PWD" "$A" "$NCCL_B" "$ROLE_NAME" "$TORCHELASTIC_RUN_ID" "$@" >"./$0"'


def odd_text(chance, most=8):
    return "".join(chance.choices(PIECES, k=chance.randint(0, most)))


def odd_name(chance):
    return f"{odd_text(chance)}{chance.randrange(10**6)}"


def check_a_launch(seed, parent, launch):
    """`launch` runs ddlaunch for one rank, with these further words."""
    chance = random.Random(seed)
    folder, logs, dump, run_id = (odd_name(chance) for _ in range(4))
    a, b, role, *arguments = (odd_text(chance) for _ in range(20))
    work = parent / folder
    work.mkdir()
    flags = ["--workdir", work, "--log-dir", work / logs, "--role", role, "--rdzv-id", run_id]
    launch(*flags, "--env", f"A={a}", f"--env=NCCL_B={b}", "sh", "-c", DUMP, dump, *arguments)
    given = os.fsdecode((work / dump).read_bytes()).split("\0")[:-1]
    assert given == [str(work), a, b, role, run_id, *arguments], seed
    assert sorted(os.listdir(work)) == sorted([dump, logs]) and not (parent / "ran").exists()
