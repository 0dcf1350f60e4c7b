"""No wait outlasts the timeout, and a program can always end."""

import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import fanfold
from worlds import TIMEOUT, in_processes

SET_UP = """
import os, signal, sys, threading, time, torch, fanfold
group, absent = fanfold.Group.local(2, sys.argv[1])
ids = torch.zeros(1, 1, dtype=torch.int64, device=group.device)
"""
CLOSED_BY_A_HANDLER = """
signal.signal(signal.SIGTERM, lambda *_: group.close())
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
for call in (lambda: group.dispatch(ids, ids, 2), group.check):
    try:
        call()
    except fanfold.Error as error:
        print(error)
"""
DAEMON_THREADS = """
def stuck(group):
    return group.dispatch(ids, ids, 2) if group.rank else time.sleep(60)
threading.Thread(target=group.dispatch, args=(ids, ids, 2), daemon=True).start()
others = fanfold.Group.local(2, group.device)
threading.Thread(target=fanfold.run, args=(others, stuck), daemon=True).start()
time.sleep(0.5)
print("leaving")
"""
FAILED_LAST_CALL = """
(group,) = fanfold.Group.local(1, "cuda")
group.dispatch(ids, ids + 9, 2, capacity=1)
"""


def run_program(program, device):
    command = [sys.executable, "-c", SET_UP + program, device]
    result = subprocess.run(command, capture_output=True, text=True, timeout=45, check=False)
    assert result.returncode == 0, result.stderr
    return result


def test_a_signal_handler_may_close_a_group_whose_call_is_blocked(device):
    printed = run_program(CLOSED_BY_A_HANDLER, device).stdout
    assert printed.splitlines() == ["rank 0 was interrupted", "the group is closed"]


def test_a_program_ends_while_daemon_threads_are_in_calls(device):
    result = run_program(DAEMON_THREADS, device)
    assert result.stdout == "leaving\n"
    assert "Traceback" not in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["", "del group"], ids=["at exit", "when dropped"])
def test_an_error_that_nothing_collected_is_printed(ending):
    errors = run_program(FAILED_LAST_CALL + ending, "cuda").stderr
    assert errors.count("token 0 has expert id 9") == 1


def test_closing_ends_a_call_that_blocks_another_thread(device):
    group, _absent = fanfold.Group.local(2, device)
    ids, errors = torch.zeros(1, 1, dtype=torch.int64, device=device), []

    def call():
        try:
            group.dispatch(ids, ids, 2)
        except fanfold.PeerTimeout as error:
            errors.append(str(error))

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    time.sleep(0.2)
    group.close()
    thread.join(TIMEOUT)
    assert errors == ["rank 0 was interrupted"]


@pytest.mark.parametrize("call", ["Group", "find_domain_size", "empty"])
def test_set_up_names_a_rank_that_stays_away_and_can_be_tried_again(call):
    def task(rank):
        group = fanfold.Group(None, "cpu", timeout=1)
        action = {
            "Group": lambda: fanfold.Group(None, "cpu", timeout=1).num_ranks,
            "find_domain_size": lambda: fanfold.find_domain_size(None, "cpu", timeout=1),
            "empty": lambda: len(group.empty(2)),
        }[call]
        if rank == 0:
            with pytest.raises(fanfold.PeerTimeout, match=r"^rank 1 did not join"):
                action()
        dist.barrier()
        return action()

    assert in_processes(2, task) == [2, 2]


def test_ranks_in_different_set_up_calls():
    def task(rank):
        with pytest.raises(fanfold.MismatchError, match="the set-up call"):
            (fanfold.Group, fanfold.find_domain_size)[rank](None, "cpu")
        return fanfold.find_domain_size(None, "cpu")

    assert in_processes(2, task) == [2, 2]


def round_trip(group, capacity=None):
    x = torch.ones(2, 4, device=group.device)
    ids = torch.arange(group.num_ranks, device=group.device).repeat(2, 1)
    return (
        group.combine(*group.dispatch(x, ids, group.num_ranks, capacity=capacity)).unique().tolist()
    )


def test_the_runner_leaves_a_stuck_rank_behind(device):
    groups, release = fanfold.Group.local(2, device, timeout=0.2), threading.Event()
    with pytest.raises(fanfold.PeerTimeout, match=r"^rank 1 "):
        fanfold.run(groups, lambda group: release.wait() if group.rank else round_trip(group))
    with pytest.raises(ValueError, match="still in another run"):
        fanfold.run(groups, round_trip)
    release.set()


@pytest.mark.parametrize(
    "others",
    [lambda group: None, round_trip, lambda group: round_trip(group, 8)],
    ids=["idle", "waiting", "queued"],
)
def test_groups_run_again_after_a_rank_s_own_exception(device, others):
    groups = fanfold.Group.local(3, device, timeout=TIMEOUT)
    for failing in range(2):
        with pytest.raises(ZeroDivisionError):
            fanfold.run(
                groups, lambda g, failing=failing: 1 / 0 if g.rank == failing else others(g)
            )
        assert fanfold.run(groups, round_trip) == [[3]] * 3
    for group in groups:
        group.close()


def test_the_runner_passes_on_the_caller_s_modes(device):
    def body(group):
        a = torch.ones(2, 2)
        assert not torch.autograd.is_multithreading_enabled()
        return (a @ a).dtype, a.device.type, torch.is_grad_enabled()

    with torch.autocast(device, torch.float16), torch.device(device), torch.no_grad():
        assert (
            fanfold.run(fanfold.Group.local(2, device), body)
            == [(torch.float16, device, False)] * 2
        )
