"""ddsh on the same cases as pdsh and dshbak."""

import shutil
import signal
import subprocess

import pytest

from harness import is_running, run, wait_until
from ssh_lab import environment

EXEC = ["-R", "exec"]


@pytest.fixture
def link(tmp_path):
    path = tmp_path / "pdsh"
    path.symlink_to(shutil.which("ddsh"))
    return path


def lines(text):
    return sorted(text.splitlines())


TARGETS = [
    "-w a,b -w c",
    "-w n[08-11],r[1-2]n[1-2]",
    "-w n[1-9] -x n[2-4],n9",
    "-x n2 -w n[1-3],-n3",
    "-w n[1-20],/1$/",
    "-w n[1-20] -x /1/",
    "-w n[1-20],-/^n1",
    "-w a,a,b",
    "-w ^hosts",
    "-w n[1-5] -x ^hosts",
    "-w n[1-5],-^hosts",
    "-w ^outer,z",
    "-w -",
    "-w bob@n[1-2],exec:carol@m,k -l dave",
    "-w a.example,b.example",
    "-w a.example,b.example -K",
    "-w a.example,b.test,10.0.0.1",
    "-N -w a,b",
    "-w ^site/all",
    "-x n2",
    "-w /2/",
    "",
]


@pytest.mark.parametrize("targets", TARGETS)
def test_targets_labels_and_parameters_are_pdshs(tmp_path, targets):
    (tmp_path / "hosts").write_text("# rack 1\nn[1-2] n4,m # spare\n\n")
    (tmp_path / "outer").write_text("#include hosts\ny\n")
    (tmp_path / "site").mkdir()
    (tmp_path / "site/all").write_text("#include ./hosts\n#include more of them later\nz\n")
    command = [*EXEC, *targets.split(), "echo", "%h %u %n 100%% %x"]
    options = {"cwd": tmp_path, "input": "s1\ns2\n", "env": environment(WCOLL="hosts")}
    expected = lines(run("pdsh", *command, **options).stdout)
    assert expected and lines(run("ddsh", *command, **options).stdout) == expected


def test_host_files_as_people_save_them(tmp_path):
    (tmp_path / "plain").write_bytes(b"\xef\xbb\xbfa_1\r\n\tb\r\n::1\r\n")
    (tmp_path / "slots").write_text("me@n[1-2] slots=8\n")
    command = ["ddsh", *EXEC, "-l", "you", "-w", "^plain", "-N", "echo", "%u@%h"]
    assert lines(run(*command, cwd=tmp_path).stdout) == ["you@::1", "you@a_1", "you@b"]
    assert "slots:1" in run("ddsh", "-w", "^slots", "true", cwd=tmp_path, status=2).stderr


def test_w_chooses_among_the_hosts_of_a_host_file(tmp_path):
    def ddsh(*flags, **options):
        command = ["ddsh", *EXEC, "-l", "you", *flags, "-H", "hosts", "-N", "echo", "%u@%h"]
        return run(*command, cwd=tmp_path, **options)

    (tmp_path / "hosts").write_text("me@n[1-2] slots=8\nn3\n")
    assert lines(ddsh().stdout) == ["me@n1", "me@n2", "you@n3"]
    assert lines(ddsh("-w", "n2").stdout) == ["me@n2"]
    assert lines(ddsh("-w", "/[13]/", "-x", "n1").stdout) == ["you@n3"]
    assert "n9" in ddsh("-w", "n9", status=2).stderr
    assert "without a user" in ddsh("-w", "root@n1", status=2).stderr


@pytest.mark.parametrize("flag", ["-q", "-Q"])
def test_settings_are_shown_as_pdsh_shows_them(flag):
    command = ["-R", "ssh", flag, "-w", "n[1-9],m", "-x", "n4", "-t", "3", "-l", "bob", "uptime"]
    env = environment(FANOUT="7", PDSH_COMMAND_TIMEOUT="9", PDSH_CONNECT_TIMEOUT="5")
    ours, theirs = (run(tool, *command, env=env).stdout.splitlines() for tool in ("ddsh", "pdsh"))
    assert set(ours) <= set(theirs) and ours[-1] == theirs[-1]


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ("true", "no remote hosts"),
        ("-w a -x a true", "no remote hosts"),
        ("-w n[3-1] true", "3-1"),
        ("-w n[1-200000] true", "100000"),
        ("-w a -R rsh true", "'rsh' is not supported"),
        ("-w rsh:a true", "'rsh' is not supported"),
        ("-g gpus true", "-g is not supported"),
        ("-w a -f 0 true", "-f"),
        ("-w a,/(/ true", "bad pattern"),
        ("-w ^missing true", "missing"),
        ("-w a -l -oX true", "-oX"),
        ("-w", "-w needs a value"),
    ],
)
def test_bad_usage_is_named(link, arguments, cause):
    assert cause in run("ddsh", *arguments.split(), status=2).stderr
    run(link, *arguments.split(), status=1)


def check_statuses(runner, link, arguments, expected):
    runner("ddsh", *arguments, status=expected)
    for flags in ([], ["-S"]):
        theirs = runner("pdsh", *flags, *arguments, status=None).returncode
        runner(link, *flags, *arguments, status=theirs)


@pytest.mark.parametrize(
    "arguments,expected",
    [
        (["true"], 0),
        (["sh", "-c", "exit $((%n * 3))"], 6),
        (["sh", "-c", "[ %n != 1 ] || kill -9 $$"], 137),
        (["no-such-program"], 255),
    ],
)
def test_local_exit_statuses(link, arguments, expected):
    check_statuses(run, link, [*EXEC, "-w", "n[1-3]", *arguments], expected)


@pytest.mark.parametrize(
    "hosts,command,expected",
    [("node[1-2]", "exit $((%n * 3))", 3), ("node1", "kill -9 $$", 137), ("nope", "true", 255)],
)
def test_remote_exit_statuses(cluster, link, hosts, command, expected):
    check_statuses(cluster.run, link, ["-R", "ssh", "-w", hosts, command], expected)


def test_a_local_command_times_out_even_if_it_ignores_term(link):
    command = [*EXEC, "-u", "1", "-w", "a", "sleep", "1000"]
    run("pdsh", "-S", *command, status=254)
    run(link, "-S", *command, status=254)
    stubborn = ["env", "--ignore-signal=TERM", "sleep", "1000"]
    run("ddsh", *EXEC, "-u", "0.3", "-w", "a", *stubborn, status=254)


def test_a_remote_command_times_out(cluster):
    command = "while echo; do sleep 0.2; done"
    assert "node1: command timeout" in (
        cluster.run("ddsh", "-u", "0.3", "-w", "node1", command, status=254).stderr
    )


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"DSHPATH": "/opt/x:/usr/bin"},
        {"PDSH_SSH_ARGS_APPEND": "-o HostName=node3"},
        {"PDSH_SSH_ARGS": "-oSetEnv=LC_PAPER=%n"},
        {"PDSH_SSH_ARGS": "-l %u %h -oSetEnv=LC_PAPER=%h"},
    ],
    ids=str,
)
def test_ssh_runs_match(cluster, variables):
    command = ["-w", "node[1-2]", "echo", "%h $PATH $LC_PAPER 'a  b';", "uname -n >&2"]
    env = environment(PDSH_RCMD_TYPE="ssh", **variables)
    ours, theirs = (cluster.run(tool, *command, env=env) for tool in ("ddsh", "pdsh"))
    assert len(lines(ours.stdout)) == 2
    assert (lines(ours.stdout), lines(ours.stderr)) == (lines(theirs.stdout), lines(theirs.stderr))


def test_lines_are_whole_and_the_last_gets_an_end():
    script = "printf 'a\\r'; sleep 0.05; printf 'b\\n'; (sleep 0.05; printf late) &"
    output = run("ddsh", *EXEC, "-w", "m,n", "sh", "-c", script, text=False).stdout
    assert sorted(output.split(b"\n")) == [b"", b"m: a\rb", b"m: late", b"n: a\rb", b"n: late"]


def test_one_unlabelled_host_is_copied_exactly():
    assert run("ddsh", *EXEC, "-N", "-w", "a", "printf", "x\\0y").stdout == "x\0y"


def test_grouping_is_dshbaks_with_the_odd_host_last():
    command = [*EXEC, "-w", "n[1-60]", "sh", "-c", "echo same; [ %h != n7 ] || echo odd"]
    expected = run("dshbak", "-c", input=run("pdsh", *command).stdout).stdout
    assert run("dshbak", "-c", input=run("ddsh", *command).stdout).stdout == expected
    assert run("ddsh", "-c", *command).stdout == expected
    assert "n[1-6,8-60]\n" in expected and expected.endswith("odd\n")


def test_a_silent_host_is_a_group():
    output = run("ddsh", "-c", *EXEC, "-w", "n[1-3]", "sh", "-c", "[ %n = 0 ] || echo x").stdout
    assert output.replace("-" * 16 + "\n", "") == "n[2-3]\nx\nn1\n"


def test_past_its_limit_grouping_gives_way_to_labels():
    script = 'ddsh -c -R exec -w a,b sh -c "$0" | awk "{n[\\$1]++} END {print n[\\"a:\\"], NR}"'
    flood = f"[ %h = b ] || yes {'x' * 999} | head -280000"
    result = run("sh", "-c", script, flood)
    assert result.stdout == "280000 280000\n" and "the rest is not grouped" in result.stderr


def test_fanout_is_a_sliding_window(tmp_path):
    script = "echo + >>log; until [ $(grep -c + log) -ge 3 ]; do sleep 0.01; done; echo - >>log"
    run("ddsh", *EXEC, "-f", "3", "-w", "n[1-12]", "sh", "-c", script, cwd=tmp_path)
    log = "".join((tmp_path / "log").read_text().split())
    assert len(log) == 24
    assert max(log[:k].count("+") - log[:k].count("-") for k in range(24)) == 3


def test_fail_fast_stops_the_others(tmp_path, link):
    script = (
        "case %h in a) trap 'touch cleaned; exit' TERM; touch up; sleep 1000 & wait;;"
        "b) until [ -e up ]; do sleep 0.01; done; exit 4;; c) touch started;; esac"
    )
    command = [*EXEC, "-k", "-f", "2", "-w", "a,b,c", "sh", "-c", script]
    run("ddsh", *command, cwd=tmp_path, status=4)
    assert {path.name for path in tmp_path.iterdir()} == {"up", "cleaned", "pdsh"}
    run(link, *command, cwd=tmp_path, status=1)


def test_the_first_interrupt_shows_the_status_and_the_second_ends():
    command = ["env", "--default-signal=INT", "ddsh", *EXEC, "-N", "-w", "a,b", "-f", "1"]
    command += ["sh", "-c", "echo $$; exec sleep 1000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        sleeper = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.stderr.readline() == "ddsh: a: command in progress\n"
        assert is_running(sleeper)
        wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert process.returncode in (130, -signal.SIGINT) and not is_running(sleeper)


def test_output_that_cannot_be_written():
    result = run("sh", "-c", "ddsh -R exec -w a echo x >/dev/full", status=1)
    assert "No space left" in result.stderr
    result = run("bash", "-o", "pipefail", "-c", "ddsh -R exec -w a,b yes | head -1", status=141)
    assert result.stderr == ""


def test_with_no_command_commands_come_from_standard_input():
    result = run("ddsh", *EXEC, "-w", "a", input="echo %h | tr a A\n\n!echo here\nquit\necho no\n")
    assert result.stdout == "a: A\nhere\n"
