"""ssh's questions reach the terminal, one at a time."""

import time

import pytest

from harness import wait_until

PASSPHRASE = "Enter passphrase for key"


def lock_key(lab, config=""):
    key = lab.key("locked", passphrase="open sesame")
    lab.authorize(lab.public(key))
    lab.configure(f"IdentityFile {key}\n{config}")


@pytest.mark.parametrize("config", ["", "Host node2 node3\nProxyJump node1\n"], ids=["", "jump"])
def test_a_passphrase_is_asked_for_once_and_not_shown(lab, config):
    lock_key(lab, config)
    terminal = lab.terminal("ddsh", "-w", "node[1-3]", "echo", "in")
    terminal.expect(PASSPHRASE)
    terminal.type("open sesame\n")
    assert terminal.finish() == 0
    assert terminal.seen.count(": in") == 3
    assert terminal.seen.count(PASSPHRASE) == 1
    assert "sesame" not in terminal.seen and terminal.echoes()


def test_a_wrong_passphrase_is_asked_for_again(lab):
    lock_key(lab)
    terminal = lab.terminal("ddsh", "-w", "node[1-3]", "echo", "in")
    for count, answer in enumerate(["wrong\n", "open sesame\n"], 1):
        terminal.expect(PASSPHRASE, count)
        terminal.type(answer)
    assert terminal.finish() == 0
    assert terminal.seen.count(PASSPHRASE) == 2


def test_time_at_a_prompt_is_not_counted(lab):
    lock_key(lab)
    terminal = lab.terminal("ddsh", "-u", "3", "-w", "node1", "true")
    terminal.expect(PASSPHRASE)
    time.sleep(3.2)
    terminal.type("open sesame\n")
    assert terminal.finish() == 0


def test_a_jump_host_that_asks_for_longer_than_ssh_waits_asks_again(lab):
    lock_key(lab, "Host node2\nProxyCommand ssh -W %h:%p node1\n")
    terminal = lab.terminal("ddsh", "-t", "2", "-w", "node2", "true")
    terminal.expect(PASSPHRASE, 2)
    terminal.type("open sesame\n")
    assert terminal.finish() == 0


def test_an_interrupt_at_a_prompt_restores_the_terminal(lab):
    lock_key(lab)
    terminal = lab.terminal("ddsh", "-b", "-w", "node[1-3]", "true")
    terminal.expect(PASSPHRASE)
    assert not terminal.echoes()
    terminal.type("\x03")
    assert terminal.finish() == 130
    assert terminal.echoes()


def test_with_no_terminal_a_locked_key_fails_at_once(lab):
    lock_key(lab)
    result = lab.run("ddsh", "-w", "node1", "true", status=255, start_new_session=True)
    assert "Permission denied" in result.stderr


def test_each_unknown_host_key_is_put_to_the_user(lab):
    lab.know()
    lab.configure("HashKnownHosts no\n")
    terminal = lab.terminal("ddsh", "-f", "1", "-w", "node[1-2]", "echo", "in")
    for count, answer in enumerate(["yes\n", "no\n"], 1):
        terminal.expect("continue connecting (yes/no", count)
        assert terminal.echoes()
        terminal.type(answer)
    assert terminal.finish() == 255
    assert "node1: in" in terminal.seen and "node2: in" not in terminal.seen
    known = (lab.ssh / "known_hosts").read_text()
    assert "node1" in known and "node2" not in known


def test_a_second_factor_is_asked_for_each_host_in_turn(lab):
    checker = lab.dir / "check-code"
    checker.write_text('#!/bin/sh\n[ "$(tr -d "\\0")" = "code-$(uname -n)" ]\n')
    checker.chmod(0o755)
    pam = f"auth required pam_exec.so expose_authtok {checker}\n" + "".join(
        f"{step} required pam_permit.so\n" for step in ("auth", "account", "session")
    )
    settings = ["UsePAM yes", "KbdInteractiveAuthentication yes", "PermitRootLogin yes"]
    settings.append("AuthenticationMethods publickey,keyboard-interactive")
    config = ""
    for node in lab.cluster.nodes:
        lab.replace_file(node, "/etc/pam.d/sshd", pam)
        config += f"Host {node}\nPort {lab.sshd(*settings, node=node)}\n"
    lab.know_everywhere()
    lab.configure(config)
    terminal = lab.terminal("ddsh", "-w", "node[1-3]", "echo", "in")
    for count in (1, 2, 3):
        wait_until(lambda count=count: terminal.screen().count(") Password: ") == count)
        asker = terminal.seen.rpartition("(root@")[2].partition(")")[0]
        terminal.type(f"code-{asker}\n")
    assert terminal.finish() == 0
    assert terminal.seen.count(": in") == 3 and "code-" not in terminal.seen
