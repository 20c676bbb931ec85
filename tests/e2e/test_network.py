"""Each node's interface, chosen by probes, on hosts with misleading networks."""

import os
import re

from harness import run
from launching import SLEEPER

SHOW = ["sh", "-c", "echo $NCCL_SOCKET_IFNAME $GLOO_SOCKET_IFNAME $MASTER_ADDR"]
REAL = ["=eth0 eth0 10.71.1.1", "=enp1s0 enp1s0 10.71.1.1", "=ens5 ens5 10.71.1.1"]


def chosen(cluster, *flags):
    result = cluster.run("ddlaunch", *(flags or ["-w", "node[1-3]"]), *SHOW)
    return [line.split("] ")[1] for line in sorted(result.stdout.splitlines())]


def ip(cluster, machine, commands):
    run("ip", "-n", f"{cluster.prefix}-{machine}", "-batch", "-", input=commands)


def add_network(cluster, name, subnet, connected=("node1", "node2", "node3")):
    """A second interface on each node, which the kernel lists after the first."""
    ip(cluster, "ws", f"link add sw-{name} up type bridge\n")
    for k, node in enumerate(cluster.nodes, 1):
        peer = f"{name}-{k}"
        ip(
            cluster,
            node,
            f"link add {name} up type veth peer name {peer} netns {cluster.prefix}-ws\n"
            f"addr add {subnet}.{k}/24 dev {name}\n",
        )
        master = f"master sw-{name}" if node in connected else ""
        ip(cluster, "ws", f"link set {peer} {master} up\n")


def firewall(cluster, node, rule):
    table = f"table ip test {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}"
    cluster.on(node, "nft", "-f", "-", input=table)


def test_each_node_gets_its_own_interface_despite_docker0_and_127_0_1_1(cluster):
    assert chosen(cluster) == REAL


def test_a_vpn_is_used_only_when_nothing_else_works(own_cluster):
    add_network(own_cluster, "tailscale0", "100.64.0")
    assert chosen(own_cluster) == REAL
    firewall(own_cluster, "node3", "ip saddr 10.71.1.0/24 drop")
    assert chosen(own_cluster) == ["=tailscale0 tailscale0 100.64.0.1"] * 3


def test_a_network_that_only_looks_shared_is_passed_over(own_cluster):
    # The working one now has a VPN's name, so the dead one is tried first.
    add_network(own_cluster, "eth10", "192.168.7", connected=["node1", "node2"])
    add_network(own_cluster, "wg0", "192.168.8")
    for node in own_cluster.nodes:
        firewall(own_cluster, node, "ip saddr 10.71.1.0/24 drop")
    assert chosen(own_cluster) == ["=wg0 wg0 192.168.8.1"] * 3


def test_a_bridge_and_a_dead_namesake_ahead_of_the_working_interface_are_passed_over(own_cluster):
    for node in own_cluster.nodes:
        ip(own_cluster, node, "link add br-x up type bridge\naddr add 10.9.0.1/24 dev br-x\n")
        firewall(own_cluster, node, "ip saddr 10.71.1.0/24 tcp flags syn reject with tcp reset")
    add_network(own_cluster, "eth10", "192.168.7", connected=[])
    add_network(own_cluster, "eth1", "192.168.8")
    assert chosen(own_cluster) == ["=eth1 eth1 192.168.8.1"] * 3


def test_nodes_that_know_only_their_own_names_meet(lab):
    for node in lab.cluster.nodes:
        lab.replace_file(node, "/etc/hosts", f"127.0.1.1 {node}.nowhere.example {node}\n")
    assert chosen(lab.cluster) == REAL


def test_a_probe_is_not_fooled_by_another_machine_at_the_same_address(own_cluster):
    """Node 3's traffic for node 2 is diverted to a server of its own, which does answer."""
    own_cluster.on("node3", "nft", "-f", "-", input=DIVERT)
    own_cluster.on("node3", "sh", "-c", IMPOSTOR)
    result = own_cluster.run("ddlaunch", "-w", "node[1-3]", "true", status=125)
    assert re.search("node3 cannot reach node2 at 10.71.1.2 .*another machine", result.stderr)


DIVERT = """table ip test { chain output { type nat hook output priority 0;
    ip daddr 10.71.1.2 meta l4proto tcp redirect to :7000; }; }"""
IMPOSTOR = """/usr/bin/python3 -c '
import os, socket
server = socket.create_server(("", 7000))
if not os.fork():
    while True:
        client = server.accept()[0]
        client.send(client.recv(99)[1:])
' </dev/null >/dev/null 2>&1"""


def test_the_users_own_settings_win(own_cluster):
    add_network(own_cluster, "eth1", "192.168.9")
    (own_cluster.home("node2") / ".nccl.conf").write_text("# site\nNCCL_SOCKET_IFNAME=eth1\n")
    (own_cluster.home("node3") / ".bashrc").write_text("export GLOO_SOCKET_IFNAME=eth1\n")
    (own_cluster.workdir / "hosts").write_text("node1 iface=eth1\nnode2\nnode3\n")
    expected = ["=eth1 eth1 192.168.9.1", "eth1 192.168.9.1", "=eth1 eth1 192.168.9.1"]
    assert chosen(own_cluster, "-H", "hosts") == expected
    (own_cluster.workdir / "hosts").write_text("node1 NCCL_SOCKET_IFNAME=^docker,lo,eth0\nnode2\n")
    assert chosen(own_cluster, "-H", "hosts")[0] == "^docker,lo,eth0 eth1 192.168.9.1"


def test_an_empty_variable_hides_nccls_file_as_it_does_from_nccl(cluster):
    (cluster.workdir / "conf").write_text("NCCL_SOCKET_IFNAME=docker0\n")
    flags = ["--env=NCCL_CONF_FILE=conf", "--env=NCCL_SOCKET_IFNAME="]
    assert chosen(cluster, "-w", "node[1-3]", *flags) == REAL


def test_an_interface_that_is_not_there_is_an_error(cluster):
    (cluster.workdir / "hosts").write_text("node1\nnode2 iface=eth0\n")
    error = cluster.run("ddlaunch", "-H", "hosts", "true", status=125).stderr
    assert re.search(r"node2: iface=eth0 names none .*enp1s0", error)


def test_two_nodes_that_cannot_reach_each_other_are_named(own_cluster):
    firewall(own_cluster, "node3", "ip saddr 10.71.1.2 tcp dport != 22 tcp flags syn drop")
    result = own_cluster.run("ddlaunch", "-w", "node[1-3]", "touch", "ran", status=125)
    assert "node2 cannot reach node3 at 10.71.1.3 (ens5)" in result.stderr
    assert "node1" not in result.stderr
    assert not (own_cluster.workdir / "ran").exists()


def test_a_firewall_on_the_first_node_is_named(own_cluster):
    firewall(own_cluster, "node1", "iif eth0 tcp dport != 22 reject with tcp reset")
    result = own_cluster.run("ddlaunch", "-w", "node[1-3]", "true", status=125)
    assert re.search(
        r"node\S+: cannot reach node1 on TCP port \d+: Connection refused", result.stderr
    )


PING = """
import socket, struct, sys
with socket.create_connection(("10.71.1.1", int(sys.argv[1]))) as store:
    store.sendall(struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 7))
    try:
        print(len(store.recv(4)))
    except ConnectionResetError:
        print(0)
"""


def test_the_store_answers_the_jobs_nodes_alone(cluster, launch):
    script = "echo port=$MASTER_PORT; exec sleep 600"
    job = launch("-w", "node[1-2]", "sh", "-c", script, on=cluster)
    port = job.wait_for(r"port=(\d+)\n", 2)[0]
    answers = [
        cluster.on(node, "/usr/bin/python3", "-c", PING, port) for node in ("node2", "node3")
    ]
    assert [answer.stdout for answer in answers] == ["4\n", "0\n"]


def test_two_jobs_share_nodes_and_one_ending_leaves_the_other(cluster, launch):
    jobs = [launch("-w", "node[1-3]", *SLEEPER, on=cluster) for _ in range(2)]
    first, second = (job.ranks(3) for job in jobs)
    os.kill(first[1], 9)
    assert jobs[0].wait() == 137
    for pid in second:
        os.kill(pid, 0)
    assert (jobs[1].process.poll(), jobs[1].err) == (None, "")
