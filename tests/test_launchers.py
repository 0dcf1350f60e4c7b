"""The commands under Slurm, Ray and MPI, and what they say of the links."""

import concurrent.futures
import os
import socket

import pytest
import torch

from fanfold.cli import links, main, ranks
from fanfold.cli.launchers import Job, find_job
from fanfold.cli.links import Location
from worlds import RANK_ENVIRONMENT, in_processes, python

MASTER = {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
SRUN = {
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NTASKS": "32",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NODELIST": "gpu[07-09,12]a,cpu1",
    "SLURM_JOB_ID": "77042",
    "ENVIRONMENT": "BATCH",
}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "4",
}


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({}, None),
        ({"RANK": "5", "WORLD_SIZE": "8"} | MASTER, Job(5, 8, 5, "head", 1234)),
        (SRUN, Job(9, 16, 1, "gpu07a", 29542)),
        (
            SRUN | {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"} | MASTER,
            Job(2, 4, 0, "head", 1234),
        ),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"} | MASTER, None),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
        (MPIRUN, Job(3, 4, 3, "127.0.0.1", 29500)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"} | MASTER, Job(1, 2, 1, "head", 1234)),
    ],
)
def test_a_process_finds_its_place(variables, job):
    assert find_job(variables) == job


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"RANK": "1"}, "WORLD_SIZE is not"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "set MASTER_ADDR"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, but WORLD_SIZE is 2"),
        ({"RANK": "", "WORLD_SIZE": "2"}, "RANK is ''"),
    ],
)
def test_half_a_launchers_variables_are_an_error(variables, cause):
    with pytest.raises(ValueError, match=cause):
        find_job(variables)


def srun(tasks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    shared = {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_STEP_NODELIST": "127.0.0.1"}

    def task(rank):
        own = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "MASTER_PORT": port}
        return python("-m", "fanfold", *arguments, env=os.environ | RANK_ENVIRONMENT | shared | own)

    with concurrent.futures.ThreadPoolExecutor(tasks) as pool:
        return "".join(pool.map(task, range(tasks)))


def test_selftest_under_srun_is_one_group_and_names_its_links(device):
    output = srun(2, "selftest", "--device", device, "--round-trips", 20, "--domain-size", 1)
    assert output.count("selftest passed") == 1
    assert f"links crossed: {'gloo' if device == 'cpu' else 'NCCL'} within a host" in output


def test_selftest_alone_says_that_it_crossed_no_link(device, capsys):
    assert main(["selftest", "--device", device, "--round-trips", "1"]) == 0
    assert "links crossed: none, as all ranks share one" in capsys.readouterr().out


def test_info_explains_the_domains(capsys):
    assert main(["info"]) == 0
    assert ", since all ranks can share memory" in capsys.readouterr().out


@pytest.mark.slow
def test_info_under_srun_explains_the_jobs_domains():
    assert srun(2, "info").count("domains of this job's 2 ranks: 1 of size 2, since all") == 1


@pytest.mark.parametrize(("uuids", "claims_a_host"), [("ab", False), ("aa", True)])
def test_only_equal_uuids_turn_nccls_nvlink_off(uuids, claims_a_host):
    def task(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", {})
            patch.setattr(links, "locate", lambda _: Location("host", uuids[rank]))
            ranks.LaunchedRanks(torch.device("cpu"), 1)
            return "NCCL_HOSTID" in os.environ

    assert in_processes(2, task) == [claims_a_host] * 2


def test_the_links_of_a_cluster():
    locations = [Location(f"host{rank // 2}", f"gpu{rank}") for rank in range(8)]
    assert links.describe_links(locations, 4) == (
        "peer memory between GPUs of a host (4 of the pairs of ranks), "
        "NVLink fabric between hosts (8 of the pairs of ranks), "
        "NCCL between hosts (4 of the pairs of ranks)"
    )
