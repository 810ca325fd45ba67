"""A real one-node Slurm cluster of 4 slots, in a namespace that has only loopback."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""
SUITE = """
    import ctypes, os, pytest

    @pytest.mark.mpi(n=[3, 4])
    @pytest.mark.parametrize("round", [1, 2])
    def test_sum(comm, round):
        assert "SLURM_STEP_ID" in os.environ
        assert comm.allreduce(1) == comm.size

    @pytest.mark.mpi(n=4)
    def test_crash(comm):
        if comm.rank == 2: ctypes.string_at(0)
        comm.Barrier()

    @pytest.mark.mpi(n=4)
    def test_after(comm): comm.Barrier()

    def test_program(mpiexec):
        assert mpiexec(["sh", "-c", "printf $SLURM_PROCID"], n=4).stdout == list("0123")

    @pytest.mark.mpi(n=4)
    def test_last(comm): comm.Barrier()
"""


@pytest.fixture(scope="module")
def slurm(make_namespace, tmp_path_factory, wait_until):
    if not shutil.which("slurmctld"):
        pytest.fail("these tests need slurm-wlm, munge and libpmix-dev")
    folder = tmp_path_factory.mktemp("s")
    namespace = make_namespace("slurm")
    # The resolver ignores IPv4 while 127.0.0.1 is the only address.
    make_namespace.ip("-n", namespace, "address", "add", "127.0.0.2/8", "dev", "lo")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    # Not `ip netns exec`, which hides the cgroup file system from slurmd.
    inside = ["nsenter", f"--net=/run/netns/{namespace}", "env", f"SLURM_CONF={folder}/slurm.conf"]
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]

    def ask(*command):
        return subprocess.run(
            [*inside, *command], capture_output=True, text=True, timeout=60
        ).stdout

    with contextlib.ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = subprocess.Popen([*inside, *command], stdout=log, stderr=log)
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        assert wait_until((folder / "munge.socket").exists, 60)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        assert wait_until(lambda: ask("sinfo", "-h", "-o", "%t").strip() == "idle", 60)
        yield inside
        assert wait_until(lambda: not ask("squeue", "-h"), 60), "a job was left behind"


@pytest.fixture
def srun(is_open_mpi):
    return ["srun", "--mpi=pmix" if is_open_mpi else "--mpi=pmi2"]


@pytest.mark.parametrize("around", [[], ["salloc", "-n", "4"]], ids=["login node", "allocation"])
def test_pools_share_four_slots(make_project, slurm, srun, around):
    launcher = f"--hpc-launcher={' '.join(srun)} -n {{n}}"
    session = make_project({"test_it.py": SUITE}).run(launcher, under=[*slurm, *around])
    outcomes = session.outcomes
    assert outcomes.pop("test_crash") == "failed"
    assert list(outcomes.values()) == ["passed"] * 7
    assert session["test_crash"].text.startswith("rank 2 died of SIGSEGV")
    assert "ranks 0-1,3 stood at" in session["test_crash"].text


def test_srun_without_the_right_plugin_is_named(make_project, slurm):
    project = make_project({"test_it.py": SUITE})
    session = project.run("--hpc-launcher=srun --mpi=none", "-k", "test_after", under=slurm)
    assert session.outcomes == {"test_after": "error"}
    assert "srun --mpi=none" in session["test_after"].text


def test_srun_pytest_runs_in_place(make_project, slurm, srun):
    project = make_project({"test_it.py": SUITE})
    session = project.run("-k", "not crash", under=[*slurm, *srun, "-n", "4"])
    assert session.code == 0
    assert sorted(session.outcomes.values()) == ["passed"] * 4 + ["skipped"] * 3
    assert session.output.count("test session starts") == 1

    session = project.run("-k", "crash", under=[*slurm, *srun, "-n", "4"])
    assert session.code != 0
    assert "rank 2 died (Segmentation fault)" in session.output
