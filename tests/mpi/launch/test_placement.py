import os

import pytest

from pytest_hpcinvariants.mpi.launch import gpus
from pytest_hpcinvariants.mpi.launch.errors import NotEnoughResources
from pytest_hpcinvariants.mpi.launch.placement import placement

STEP = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}
PTY = {**STEP, "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4"}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}, (1, 2, 0)),
        ({**STEP, "SLURM_STEP_ID": "0"}, (3, 4, 1)),
        ({**STEP, "SLURM_STEP_ID": "0", "PMI_RANK": "3", "PMI_SIZE": "4"}, (3, 4, 1)),
        ({"PMI_RANK": "5", "PMI_SIZE": "8", "FLUX_TASK_LOCAL_ID": "1"}, (5, 8, 1)),
        ({"PMI_RANK": "5", "PMI_SIZE": "8", "PALS_LOCAL_RANKID": "2"}, (5, 8, 2)),
        ({**STEP, "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4", "PMI_RANK": "0"}, None),
        ({**PTY, "SLURM_TASK_PID": str(os.getpid())}, (3, 4, 1)),  # srun from that shell
        ({**PTY, "PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}, (1, 2, 0)),
        ({"SLURM_JOB_ID": "9"}, None),
        (STEP, None),  # a batch script
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, None),  # the shell of salloc
    ],
)
def test_placement(environ, expected):
    assert placement(environ) == expected


@pytest.mark.parametrize(
    ("count", "environ", "expected"),
    [
        (4, {}, {"CUDA_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "2,3"}),
        (
            None,
            {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c, GPU-d"},
            {"CUDA_VISIBLE_DEVICES": "GPU-c,GPU-d"},
        ),
        (None, {"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, {"ROCR_VISIBLE_DEVICES": "6,7"}),
        (None, {"ZE_AFFINITY_MASK": "0.0,0.1,1.0,1.1"}, {"ZE_AFFINITY_MASK": "1.0,1.1"}),
    ],
)
def test_the_second_rank_gets_the_next_visible_gpus(count, environ, expected):
    assert gpus.assign(2, 1, count, environ) == expected


@pytest.mark.parametrize(
    ("count", "visible"), [(8, ""), (8, "-1"), (8, "0"), (8, "0,-1,1"), (1, "0,1")]
)
def test_neither_the_count_nor_the_visible_list_is_exceeded(count, visible):
    with pytest.raises(NotEnoughResources, match="needs 2 GPUs"):
        gpus.assign(1, 1, count, {"CUDA_VISIBLE_DEVICES": visible})


def test_gpus_are_detected_from_files(tmp_path):
    assert gpus.detect(tmp_path) == 0
    for node, simds in enumerate([0, 304, 304]):  # the first is the CPU
        folder = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"cpu_cores_count 0\nsimd_count {simds}\n")
    assert gpus.detect(tmp_path) == 2
    (tmp_path / "dev").mkdir()
    for name in ["nvidia0", "nvidiactl", "nvidia-uvm"]:
        (tmp_path / "dev" / name).touch()
    assert gpus.detect(tmp_path) == 1


def test_a_device_that_we_may_not_open_does_not_count(tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    for name in ["nvidia0", "nvidia1", "dxg"]:
        (tmp_path / "dev" / name).touch()
    monkeypatch.setattr(os, "access", lambda path, mode: path.name == "nvidia1")
    assert gpus.detect(tmp_path) == 1
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert gpus.detect(tmp_path) == 0
    monkeypatch.setattr(os, "access", lambda path, mode: path.name == "dxg")
    assert gpus.detect(tmp_path) == 1


def test_intels_gpus_count_unless_they_are_part_of_the_processor(tmp_path):
    (tmp_path / "dev/dri").mkdir(parents=True)
    for node, slot in [("renderD128", "0000:00:02.0"), ("renderD129", "0000:3a:00.0")]:
        (tmp_path / "dev/dri" / node).touch()
        (tmp_path / slot).mkdir()
        (tmp_path / slot / "vendor").write_text("0x8086\n")
        (tmp_path / "sys/class/drm" / node).mkdir(parents=True)
        (tmp_path / "sys/class/drm" / node / "device").symlink_to(tmp_path / slot)
    assert gpus.detect(tmp_path) == 1
