"""Runs the scripts in `programs/` on real MPI ranks."""

import os
import re
import sys

import pytest

import anygrad
from anygrad.backend.cpus import count_usable_cpus


def assert_passed(result, rank_count):
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("every check passed") == max(rank_count, 1)


@pytest.mark.parametrize("rank_count", [0, 3], ids=["without mpiexec", "three"])
def test_collective_checks_pass(launch, rank_count):
    assert_passed(launch(rank_count, "programs/collectives.py"), rank_count)


def test_ddp_on_two_ranks_matches_single_process(launch):
    assert_passed(launch(2, "programs/replicas.py"), 2)


@pytest.mark.backends("numpy")
def test_ddp_on_three_ranks_matches_single_process(launch):
    checks = [
        "check_training_matches_single_process",
        "check_ranks_can_mix_compiled_traced_and_eager_steps",
        "check_row_weighted_average_matches_single_process",
    ]
    assert_passed(launch(3, "programs/replicas.py", *checks), 3)


def test_fit_on_two_ranks_matches_single_process(launch, backend):
    checks = []
    if backend == "strict":
        checks = ["check_options", "check_ignored_labels", "check_stopping"]
    assert_passed(launch(2, "programs/fitting.py", *checks), 2)


@pytest.mark.backends("numpy")
def test_fit_on_three_ranks_matches_single_process(launch):
    checks = ["options", "ignored_labels", "loaders_and_streams", "stopping"]
    assert_passed(launch(3, "programs/fitting.py", *[f"check_{name}" for name in checks]), 3)


@pytest.mark.backends("numpy")
def test_trials_are_distributed_across_ranks(launch):
    assert_passed(launch(3, "programs/sweeping.py"), 3)


@pytest.mark.backends("numpy")
def test_killed_fit_resumes_with_different_world_size(launch, tmp_path):
    def run_example(rank_count, name, script="../../examples/distributed.py"):
        return launch(rank_count, script, "--epochs", "3", "--checkpoint", str(tmp_path / name))

    killed = run_example(2, "resumed", "programs/killed_fit.py")
    assert killed.returncode != 0
    assert len(anygrad.load(tmp_path / "resumed")["state"]["history"]["loss"]) == 1
    assert run_example(0, "uninterrupted").returncode == 0
    resumed = run_example(3, "resumed")
    assert resumed.returncode == 0 and resumed.stdout.count("val_loss") == 1, resumed.stderr
    actual, expected = (
        anygrad.load(tmp_path / name)["state"] for name in ("resumed", "uninterrupted")
    )
    for name, curve in expected["history"].items():
        assert actual["history"][name] == pytest.approx(curve, rel=1e-5)
    for name, weight in expected["weights"].items():
        assert anygrad.allclose(actual["weights"][name], weight, atol=1e-5)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("failure_mode", "cause"),
    [
        ("exception", "KeyError: 'a missing column'\nrank 1 of 2 raised KeyError"),
        ("sys.exit", r"rank 1 of 2 raised SystemExit\(3\)"),
        ("early exception", "KeyError: 'a missing column'"),
        ("early exit", "no such file"),
        ("SIGKILL", "signal 9|exit code 9"),
        (
            "exit before a collective",
            "rank 0 is waiting to synchronize at a barrier, but rank 1 exited first",
        ),
        ("exit before a message", "waiting to receive from rank 1 with tag 0, but rank 1 exited"),
        (
            "SystemExit",
            r"raised SystemExit\(3\)" if sys.version_info >= (3, 12) else "1 exited first",
        ),
        ("stall", "rank 0 timed out after 0.5 s waiting to synchronize at a barrier"),
        ("parameter usage change", r"no gradient for \['bias'\] on this rank"),
    ],
)
def test_rank_failure_aborts_job_and_reports_cause(launch, failure_mode, cause):
    result = launch(2, "programs/failures.py", failure_mode)
    assert result.returncode != 0
    assert re.search(cause, result.stdout + result.stderr), result.stdout + result.stderr


@pytest.mark.backends("numpy")
def test_clean_or_caught_exit_does_not_abort_job(launch):
    result = launch(2, "programs/failures.py", "none")
    assert (result.returncode, result.stdout, result.stderr) == (0, "rank 0 finished\n", "")


@pytest.mark.backends("numpy")
def test_cpu_cores_are_partitioned_among_ranks(launch):
    result = launch(2, "programs/threads.py", OMP_NUM_THREADS="")
    before, *after = map(int, result.stdout.split())
    cores_per_rank = max(1, count_usable_cpus() // 2)
    assert after[0] == min(before, cores_per_rank) and max(after) <= cores_per_rank


@pytest.mark.backends("numpy")
def test_non_mpi_launcher_is_rejected(launch):
    result = launch(0, "programs/threads.py", WORLD_SIZE="4")
    assert "WORLD_SIZE is 4, but MPI sees 1 process" in result.stderr


@pytest.mark.backends("numpy")
def test_cpu_quota_is_partitioned_among_ranks(launch):
    result = launch(2, "programs/cpu_quota.py", OMP_NUM_THREADS="")
    assert result.stdout.split() == ["3", "3"], result.stderr


@pytest.mark.backends("numpy")
def test_slurm_task_without_pmi_is_rejected(launch):
    result = launch(0, "programs/threads.py", SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="0")
    assert "SLURM_STEP_NUM_TASKS is 4, but MPI sees 1 process" in result.stderr


@pytest.mark.backends("numpy")
def test_collective_checks_pass_with_chunked_transfers(launch):
    assert_passed(launch(2, "programs/collectives.py", MAX_CHUNK_BYTES="8"), 2)


@pytest.mark.backends("numpy")
@pytest.mark.skipif("ANYGRAD_TEST_LARGE" not in os.environ, reason="needs 14 GB of memory")
def test_collectives_transfer_messages_over_2_gib(launch):
    assert_passed(launch(2, "programs/large_messages.py"), 2)


@pytest.mark.backends("numpy")
def test_exit_with_compiled_ddp_step_writes_no_stderr(launch):
    result = launch(0, "programs/clean_exit.py")
    assert (result.returncode, result.stderr) == (0, "")
