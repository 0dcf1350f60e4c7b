"""What torchrun, Ray, Slurm and MPI tell a process about its place in a job."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_DEFAULT_PORT = 29500
#: The rank, the number of ranks and the rank on the host. A launcher that runs inside another's
#: allocation comes first.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)


class Job(NamedTuple):
    rank: int
    size: int
    local_rank: int
    #: Where rank 0 listens.
    host: str
    port: int


def find_job(variables: Mapping[str, str]) -> Job | None:
    """None for a process that was started alone."""
    for rank_name, size_name, local_name in _VARIABLES:
        if rank_name not in variables or size_name not in variables:
            continue
        # A batch script is one process, though it is told of all the job's tasks.
        if size_name == "SLURM_NTASKS" and variables.get("ENVIRONMENT") == "BATCH":
            continue
        rank, size = _number(variables, rank_name), _number(variables, size_name)
        if rank >= size:
            raise ValueError(f"{rank_name} is {rank}, but {size_name} is {size}")
        if size == 1 and "TORCHELASTIC_RUN_ID" not in variables:
            return None
        local = next((name for name in (local_name, "SLURM_LOCALID") if name in variables), None)
        local_rank = rank if local is None else _number(variables, local)
        return Job(rank, size, local_rank, _first_host(variables, size), _port(variables))
    if "RANK" in variables:
        raise ValueError("RANK is set, but WORLD_SIZE is not; set both, or neither to run alone")
    return None


def _number(variables: Mapping[str, str], name: str) -> int:
    if not variables[name].strip().isdecimal():
        raise ValueError(f"{name} is {variables[name]!r}; it must be a whole number")
    return int(variables[name])


def _first_host(variables: Mapping[str, str], size: int) -> str:
    if host := variables.get("MASTER_ADDR"):
        return host
    if nodes := variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_NODELIST"):
        # "gpu[07-09,12]a,cpu1" begins with gpu07a.
        return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]
    on_this_host = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
    if str(size) in (variables.get(name) for name in on_this_host):
        return "127.0.0.1"
    raise ValueError(f"this is one of {size} processes; set MASTER_ADDR to the host of rank 0")


def _port(variables: Mapping[str, str]) -> int:
    if "MASTER_PORT" in variables:
        return _number(variables, "MASTER_PORT")
    # Slurm's jobs may share a host.
    offset = _number(variables, "SLURM_JOB_ID") % 1000 if "SLURM_JOB_ID" in variables else 0
    return _DEFAULT_PORT + offset
