"""Changing the test hosts' ssh set-up for one test, and typing at a terminal."""

import contextlib
import itertools
import os
import select
import shutil
import signal
import subprocess
import termios
from pathlib import Path

from harness import is_running, run, wait_until

PORTS = itertools.count(2200)


def environment(**variables):
    return os.environ | variables


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [found for child in children for found in (int(child), *descendants(child))]


def peak_memory_kib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


class Terminal:
    """A command whose controlling terminal we read and type at."""

    def __init__(self, command, **options):
        self.master, self.slave = os.openpty()
        self.seen = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            **options,
        )

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def screen(self):
        while select.select([self.master], [], [], 0)[0]:
            self.seen += os.read(self.master, 65536).decode()
        return self.seen

    def expect(self, text, count=1):
        wait_until(lambda: self.screen().count(text) >= count or self.process.poll() is not None)
        assert self.screen().count(text) >= count, self.seen

    def type(self, text):
        os.write(self.master, text.encode())

    def echoes(self):
        return bool(termios.tcgetattr(self.slave)[3] & termios.ECHO)

    def finish(self):
        wait_until(lambda: (self.screen(), self.process.poll())[1] is not None, "the command's end")
        self.screen()
        return self.process.returncode


class Lab(contextlib.ExitStack):
    """A cluster, with changes that are undone on exit."""

    def __init__(self, cluster):
        super().__init__()
        cluster.new_workdir()
        self.cluster = cluster
        self.dir = cluster.workdir
        self.run = cluster.run
        self.on = cluster.on
        self.ssh = cluster.home("ws") / ".ssh"
        self.host_key = cluster.dir / "machines" / "host_key"
        self.callback(self.reset_homes)

    def reset_homes(self):
        for machine in ("ws", *self.cluster.nodes):
            home = self.cluster.home(machine)
            for path in home.iterdir():
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            shutil.copytree(self.cluster.dir / "machines" / "ssh", home / ".ssh")

    def configure(self, text):
        (self.ssh / "config").write_text(text)

    def know(self, *lines):
        (self.ssh / "known_hosts").write_text("".join(f"{line}\n" for line in lines))

    def know_everywhere(self):
        self.know(f"* {self.public(self.host_key)}")

    def key(self, name, kind="ed25519", passphrase=""):
        path = self.dir / name
        run("ssh-keygen", "-q", "-t", kind, "-a", "1", "-N", passphrase, "-f", path)
        return path

    @staticmethod
    def public(key):
        return " ".join(Path(f"{key}.pub").read_text().split()[:2])

    def authorize(self, line):
        for node in self.cluster.nodes:
            (self.cluster.home(node) / ".ssh" / "authorized_keys").write_text(f"{line}\n")

    def mount(self, machine, *arguments):
        """Seen by that machine alone. The last argument is the place."""
        self.on(machine, "mount", *arguments)
        self.callback(self.on, machine, "umount", "--lazy", arguments[-1])

    def replace_file(self, machine, path, text):
        source = self.dir / f"{machine}-{Path(path).name}"
        source.write_text(text)
        self.mount(machine, "--bind", source, path)

    def login_shell(self, node, shell):
        others = Path("/etc/passwd").read_text().split("\n", 1)[1]
        self.replace_file(node, "/etc/passwd", f"root:x:0:0::/root:{shutil.which(shell)}\n{others}")

    def start(self, *command, **options):
        """On the workstation, until the test ends."""
        options = {"cwd": self.dir, "stdin": subprocess.DEVNULL, **options}
        process = self.enter_context(subprocess.Popen(self.cluster.command(*command), **options))
        self.callback(process.kill)
        return process

    def terminal(self, *command, **options):
        terminal = Terminal(self.cluster.command(*command), cwd=self.dir, **options)
        self.callback(terminal.close)
        return terminal

    def sshd(self, *settings, node="node1"):
        """Another server on a node. Returns its port."""
        port = next(PORTS)
        config, pid_file = self.dir / f"sshd-{port}", self.dir / f"sshd-{port}.pid"
        usual = (self.cluster.dir / "machines" / "sshd_config").read_text()
        config.write_text("\n".join([f"Port {port}", f"PidFile {pid_file}", *settings, usual]))
        self.on(node, "/usr/sbin/sshd", "-f", config, "-E", self.dir / f"sshd-{port}.log")
        pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text(), "sshd"))
        self.callback(lambda: is_running(pid) and os.kill(pid, signal.SIGTERM))
        return port

    def agent(self, *keys):
        """Returns the assignment that makes ssh use it."""
        socket = self.dir / "agent.sock"
        self.start("ssh-agent", "-D", "-a", socket, stdout=subprocess.DEVNULL)
        wait_until(socket.exists, "ssh-agent")
        run("ssh-add", *keys, env=environment(SSH_AUTH_SOCK=str(socket)))
        return f"SSH_AUTH_SOCK={socket}"
