"""Two domains on two hosts, which are network namespaces of the test's own, and a cut cable."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

DEADLINE = 3

RANK = """
import json, sys, time, torch, fanfold
rank, store, timeout = int(sys.argv[1]), sys.argv[2], float(sys.argv[3])
torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
group = fanfold.Group(device="cpu", timeout=timeout, window_bytes=1 << 20)
x, ids = torch.randn(300, 1024), torch.arange(4).expand(300, 4)
try:
    for trip in range(1_000_000):
        assert torch.equal(group.combine(*group.dispatch(x, ids, 4)), 4 * x)
        if trip == 3:
            print(group.domain_size, flush=True)
except fanfold.Error as error:
    print(json.dumps([type(error).__name__, time.monotonic()]), flush=True)
group.close()
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two namespaces, each with an interface `wire` that leads to the other."""
    names = [f"fanfold-{os.getpid()}-{host}" for host in range(2)]
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ends = ["wire", "netns", names[0]], ["name", "wire", "netns", names[1]]
            ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make network namespaces: {error.stderr.decode().strip()}")
        for host, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{host + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False, capture_output=True)


def test_ranks_find_their_domains_and_a_cut_link_is_a_timeout_on_all(hosts, tmp_path):
    def start(rank):
        program = sys.executable, "-c", RANK, str(rank), str(tmp_path / "store"), str(DEADLINE)
        return subprocess.Popen(
            ["ip", "netns", "exec", hosts[rank // 2], *program],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"},
            stdout=subprocess.PIPE,
            text=True,
        )

    ranks = [start(rank) for rank in range(4)]
    try:
        assert [rank.stdout.readline() for rank in ranks] == ["2\n"] * 4
        ip("-n", hosts[0], "link", "set", "wire", "down")
        cut = time.monotonic()
        for rank in ranks:
            kind, when = json.loads(rank.stdout.readline())
            assert kind == "PeerTimeout"
            # One deadline and the time for the news to spread, and not a deadline for each wait.
            assert when - cut < 2 * DEADLINE
        assert [rank.wait(30) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
