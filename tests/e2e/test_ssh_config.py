"""Wherever the user's ssh works, we do, with the same verdict; and plain cases stay on libssh."""

import shutil
from pathlib import Path

import pytest

from harness import run
from ssh_lab import environment

WHO = 'echo "$USER $(uname -n) ${SSH_CONNECTION##* } $LC_PAPER"'
LIBSSH, SYSTEM, REFUSED = "libssh", "system", "refused"


def check(lab, host, expected, *variables):
    known = lab.ssh / "known_hosts"
    before = known.read_bytes()

    def attempt(*command):
        known.write_bytes(before)
        result = lab.run("env", "LC_PAPER=C", *variables, *command, host, WHO, status=None)
        return (result.returncode, result.stdout, known.read_bytes() == before), result.stderr

    theirs, their_words = attempt("ssh", "-oUpdateHostKeys=no", "-oRemoteCommand=none", "-T")
    assert theirs[0] == (255 if expected == REFUSED else 0), their_words
    direct, words = attempt("DDLAUNCH_SSH=libssh", "ddsh", "-N", "-w")
    if expected == LIBSSH:
        assert direct == theirs, words
        return words
    assert direct == (255, "", True), words
    ours, words = attempt("ddsh", "-N", "-w")
    assert ours[:2] == theirs[:2], words
    return words


CONFIGS = {
    "none": ("", "node1", LIBSSH),
    "alias": ("Host gpu_01\n  HostName node2\n  User root\n  Port 22\n", "gpu_01", LIBSSH),
    "equals, quotes, CRLF": ('HOST="a" b\r\n\thostname = "node2" # why\r\n', "a", LIBSSH),
    "first value wins": ("Host a\nHostName node2\nHost *\nHostName node3\n", "a", LIBSSH),
    "negation": ("Host * !node1\nHostName node3\n", "node1", LIBSSH),
    "token": ("Host ?\nHostName node%h\n", "3", LIBSSH),
    "upper case": ("", "NODE2", LIBSSH),
    "address": ("", "10.71.1.2", LIBSSH),
    "user on the command line": ("User nobody\n", "root@node1", LIBSSH),
    "match": ("Host a\nHostName node2\nMatch host node2 !user root\nPort 9\n", "a", LIBSSH),
    "match applies": ("Match originalhost a,b localuser root\nHostName node3\n", "a", LIBSSH),
    "identities only": ("IdentitiesOnly yes\nIdentityFile %d/.ssh/id_ed25519\n", "node1", LIBSSH),
    "everyday settings": (
        "ServerAliveInterval 30\nForwardAgent yes\nAddKeysToAgent yes\nCompression yes\n"
        "RequestTTY yes\nRemoteCommand tmux\n",
        "node1",
        LIBSSH,
    ),
    "another host's proxy": ('Host far\nProxyCommand sh -c "a \\"b"\n', "node1", LIBSSH),
    "cipher": ("Ciphers chacha20-poly1305@openssh.com\n", "node1", LIBSSH),
    "key alias": ("HostKeyAlias elsewhere\n", "node1", REFUSED),
    "jump": ("Host node2\nProxyJump node1\n", "node2", SYSTEM),
    "jump, loud": ("Host node2\nProxyJump node1\nRequestTTY force\n", "node2", SYSTEM),
    "proxy": ("Host node2\nProxyCommand ssh -W %h:%p node3\n", "node2", SYSTEM),
    "match exec": ("Match exec true\nHostName node3\n", "node1", SYSTEM),
    "match final": ("Match final host node1\nSetEnv LC_PAPER=POSIX\n", "node1", SYSTEM),
    "post-quantum": ("KexAlgorithms sntrup761x25519-sha512@openssh.com\n", "node1", SYSTEM),
    "wrong user": ("User nobody\n", "node1", REFUSED),
    "no key login": ("PubkeyAuthentication no\n", "node1", REFUSED),
    "wrong key": ("IdentityFile ~/.ssh/missing\n", "node1", REFUSED),
    "closed port": ("Port 9\nHostKeyAlias node1\n", "node1", REFUSED),
    "misspelt keyword": ("Hots node1\n", "node1", REFUSED),
    "broken jump": ("Host node2\nProxyJump nobody@node1\n", "node2", REFUSED),
}


@pytest.mark.parametrize("config,host,expected", CONFIGS.values(), ids=CONFIGS)
def test_configuration(lab, config, host, expected):
    lab.configure(config)
    check(lab, host, expected)


def test_includes_are_conditional_and_leave_the_block_as_it_was(lab):
    (lab.ssh / "conf.d").mkdir()
    (lab.ssh / "conf.d" / "1").write_text("Host other\nPort 9\n")
    (lab.ssh / "unwanted").write_text("Host *\nPort 9\n")
    lab.configure("Host b\nInclude unwanted\nHost a\nInclude ~/.ssh/conf.d/*\nHostName node3\n")
    check(lab, "a", LIBSSH)


def test_a_name_with_an_underscore(lab):
    lab.replace_file("ws", "/etc/hosts", "10.71.1.2 gpu_01\n")
    lab.know(f"gpu_01 {lab.public(lab.host_key)}")
    check(lab, "gpu_01", LIBSSH)


@pytest.mark.parametrize("name,mode", [("config", 0o666), ("id_ed25519", 0o644)])
def test_files_that_others_can_reach_are_refused(lab, name, mode):
    (lab.ssh / name).chmod(mode)
    check(lab, "node1", REFUSED)


def test_a_configuration_that_a_group_of_others_can_write_is_refused(lab):
    (lab.ssh / "config").chmod(0o664)
    lab.run("ddsh", "-w", "node1", "true", env=environment(DDLAUNCH_SSH="libssh"))
    shutil.chown(lab.ssh / "config", group="users")
    check(lab, "node1", REFUSED)


def test_a_wrapper_named_ssh_is_used(lab):
    wrapper = lab.dir / "ssh"
    wrapper.write_text('#!/bin/sh\nexec /usr/bin/ssh -oHostName=node3 "$@"\n')
    wrapper.chmod(0o755)
    env = environment(PATH=f"{lab.dir}:{environment()['PATH']}")
    assert lab.run("ddsh", "-w", "node1", "uname -n", env=env).stdout == "node1: node3\n"


@pytest.mark.parametrize("way", [LIBSSH, SYSTEM])
def test_an_ordinary_user(lab, way):
    home = lab.dir / "home"
    shutil.copytree(lab.ssh, home / ".ssh")
    run("chown", "-R", "4242:4242", home)
    lab.dir.chmod(0o755)
    passwd = Path("/etc/passwd").read_text() + f"me:*:4242:4242::{home}:/bin/sh\n"
    for machine in ("ws", "node1"):
        lab.replace_file(machine, "/etc/passwd", passwd)
    become = ["setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]
    result = lab.run(*become, "ddsh", "-w", "node1", "id -u", env=environment(DDLAUNCH_SSH=way))
    assert (result.stdout, result.stderr) == ("node1: 4242\n", "")


def test_a_master_connection_is_used_and_does_not_hold_us(lab):
    lab.configure(f"ControlMaster auto\nControlPath {lab.dir}/%h\nControlPersist 100\n")
    lab.callback(lab.run, "ssh", "-O", "exit", "node1")
    assert lab.run("ddsh", "-w", "node1", "echo first").stdout == "node1: first\n"
    lab.authorize("")
    assert lab.run("ddsh", "-w", "node1", "echo second").stdout == "node1: second\n"


KNOWN_HOSTS = {
    "unknown": ([], REFUSED),
    "changed": (["node1 {other}"], REFUSED),
    "old and new": (["node1 {other}", "node1 {key} a comment"], LIBSSH),
    "wildcard": (["# note", "", "login,node? {key}"], LIBSSH),
    "negated": (["node*,!node1 {key}"], REFUSED),
    "commented out": (["#x,node1 {key}"], REFUSED),
    "revoked": (["node1 {key}", "@revoked * {key}"], REFUSED),
    "another revoked": (["node1 {key}", "@revoked * {other}"], LIBSSH),
    "as an authority": (["@cert-authority node1 {key}"], REFUSED),
    "beside a broken line": (["node1 ssh-ed25519 nonsense", "node1 {key}"], SYSTEM),
    "for another port": (["[node1]:2222 {key}"], REFUSED),
}


@pytest.mark.parametrize("lines,expected", KNOWN_HOSTS.values(), ids=KNOWN_HOSTS)
def test_host_key(lab, lines, expected):
    keys = {"key": lab.public(lab.host_key), "other": lab.public(lab.key("other"))}
    lab.know(*(line.format(**keys) for line in lines))
    check(lab, "node1", expected)


def test_hashed_names(lab):
    lab.know(f"node1 {lab.public(lab.host_key)}", f"node2 {lab.public(lab.key('other'))}")
    run("ssh-keygen", "-H", "-f", lab.ssh / "known_hosts")
    assert "node" not in (lab.ssh / "known_hosts").read_text()
    check(lab, "node1", LIBSSH)
    assert "HOST IDENTIFICATION HAS CHANGED" in check(lab, "node2", REFUSED)
    check(lab, "node3", REFUSED)


def test_a_revocation_in_a_later_file_counts(lab):
    (lab.ssh / "known_hosts2").write_text(f"@revoked node1 {lab.public(lab.host_key)}\n")
    check(lab, "node1", REFUSED)


def test_accept_new_is_left_to_ssh_which_says_so(lab):
    lab.know()
    lab.configure("StrictHostKeyChecking accept-new\n")
    assert "Permanently added" in check(lab, "node1", SYSTEM)
    check(lab, "node1", LIBSSH)


@pytest.mark.parametrize("kind", ["ecdsa", "rsa"])
def test_a_host_with_several_keys_shows_the_one_that_it_shows_ssh(lab, kind):
    key = lab.key("host", kind)
    port = lab.sshd(f"HostKey {key}")
    lab.configure(f"Port {port}\n")
    entry = f"[node1]:{port} {lab.public(key)}"
    lab.know(entry)
    check(lab, "node1", LIBSSH)
    lab.know(entry, f"[node1]:{port} {lab.public(lab.key('stale'))}")
    check(lab, "node1", REFUSED)


def test_a_host_certificate(lab):
    authority, key = lab.key("authority"), lab.key("host")
    run("ssh-keygen", "-s", authority, "-h", "-I", "host", "-n", "node1", f"{key}.pub")
    port = lab.sshd(f"HostKey {key}", f"HostCertificate {key}-cert.pub")
    lab.configure(f"Port {port}\n")
    lab.know(f"@cert-authority * {lab.public(authority)}")
    check(lab, "node1", SYSTEM)


def test_a_user_certificate(lab):
    authority = lab.key("authority")
    run("ssh-keygen", "-s", authority, "-I", "me", "-n", "root", lab.ssh / "id_ed25519.pub")
    lab.authorize(f"cert-authority {lab.public(authority)}")
    check(lab, "node1", SYSTEM)


@pytest.mark.parametrize("kind", ["ecdsa", "rsa"])
def test_default_keys_of_other_kinds(lab, kind):
    key = lab.key("key", kind)
    shutil.copy(key, lab.ssh / f"id_{kind}")
    lab.authorize(lab.public(key))
    lab.configure("")
    check(lab, "node1", LIBSSH)


def test_keys_in_an_agent(lab):
    keys = [lab.key(f"key{k}") for k in range(8)]
    agent = lab.agent(*keys)
    lab.authorize(lab.public(keys[1]))
    check(lab, "node1", LIBSSH, agent)
    lab.configure("IdentitiesOnly yes\n")
    check(lab, "node1", REFUSED, agent)
    lab.authorize(lab.public(keys[7]))  # past MaxAuthTries, unless it is tried first
    lab.configure(f"IdentityFile {keys[7]}.pub\n")
    check(lab, "node1", SYSTEM, agent)


def test_a_server_with_no_cipher_of_ours(lab):
    lab.know_everywhere()
    lab.configure(f"Port {lab.sshd('Ciphers aes256-ctr')}\n")
    check(lab, "node1", SYSTEM)
