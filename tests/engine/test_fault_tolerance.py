"""Signals, full disks, files corrupted during a run, and concurrent runs."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest
import torch

from tests.support import (
    ROOT,
    TINY_RESNET_OVERRIDES,
    assert_same_checkpoint,
    build_tiny_arguments,
    build_tiny_config,
    read_metrics,
    rewrite_json,
)
from udaplugins.checkpoint import ModelFile
from udaplugins.engine import train
from udaplugins.engine.output_directory import find_last_checkpoint
from udaplugins.uda import OBJECTIVE_REGISTRY, Objective
from udaplugins.utils import (
    DivergenceError,
    InputError,
    RetryableError,
    SignalExit,
    handle_stop_signals,
)

STEPS = 6


@OBJECTIVE_REGISTRY.register()
class FaultInjectionObjective(Objective):
    """Calls `callback(step)` in the middle of each step, and returns its result as losses."""

    callback = None

    def __init__(self, cfg, student):
        super().__init__()

    def own_losses(self, step):
        return type(self).callback(step) if self.callback else {}


@pytest.fixture
def inject_in_third_step(monkeypatch):
    def set_callback(event):
        calls = iter(range(1, 99))
        monkeypatch.setattr(
            FaultInjectionObjective,
            "callback",
            lambda step: (next(calls) == 3 and event(step)) or {},
        )

    return set_callback


@pytest.fixture(scope="module")
def settings(scene_data):
    objectives = ["FeatureDistance", "ColorMatching", "InstanceMix", "FaultInjectionObjective"]
    return {
        **scene_data,
        **TINY_RESNET_OVERRIDES,
        "SOLVER.MAX_ITER": STEPS,
        "UDA.OBJECTIVES": objectives,
    }


@pytest.fixture(scope="module")
def uninterrupted_run(settings, tmp_path_factory):
    output = tmp_path_factory.mktemp("uninterrupted_run")
    train(build_tiny_config({**settings, "OUTPUT_DIR": output}))
    return output


@pytest.fixture
def run(settings, tmp_path):
    def run_training(changes=None, resume=False):
        cfg = build_tiny_config({**settings, "OUTPUT_DIR": tmp_path / "out", **(changes or {})})
        return train(cfg, resume=resume)

    run_training.output = tmp_path / "out"
    return run_training


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_stop_signal_saves_at_end_of_step(run, uninterrupted_run, inject_in_third_step, number):
    before = signal.getsignal(number)
    inject_in_third_step(lambda step: signal.raise_signal(number))
    with pytest.raises(SignalExit) as raised:
        run()
    assert raised.value.code == 128 + number and signal.getsignal(number) == before
    assert find_last_checkpoint(run.output).name == "model_0000002.pth"
    run(resume=True)
    assert_same_checkpoint(run.output, uninterrupted_run)
    assert [line["iteration"] for line in read_metrics(run.output)] == [*range(STEPS), STEPS - 1]


@pytest.mark.parametrize("open_channel", [os.openpty, os.pipe])
def test_sighup_saves_although_output_is_closed(run, inject_in_third_step, open_channel):
    reader, writer = open_channel()
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    inject_in_third_step(lambda step: os.close(reader) or signal.raise_signal(signal.SIGHUP))
    with os.fdopen(writer, "w") as stream, redirect_stdout(stream), pytest.raises(SignalExit):
        run()
    signal.signal(signal.SIGHUP, previous_handler)
    assert find_last_checkpoint(run.output).name == "model_0000002.pth"
    assert "Stopped by SIGHUP" in (run.output / "log.txt").read_text()


def test_handle_stop_signals_leaves_sighup_ignored_under_nohup():
    previous_handler, received = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    with handle_stop_signals(received.append):
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous_handler)
    assert received == []


def test_train_saves_and_names_settings_when_out_of_memory(run, inject_in_third_step, capsys):
    inject_in_third_step(lambda step: torch.empty(2**58))
    with pytest.raises(InputError, match=r"Training ran out of memory.*ACCUMULATION_STEPS"):
        run()
    assert find_last_checkpoint(run.output).name == "model_0000001.pth"
    assert "Traceback" not in "".join(capsys.readouterr())


def test_second_sigint_exits_without_saving(run, inject_in_third_step):
    inject_in_third_step(lambda step: signal.raise_signal(2) or signal.raise_signal(2))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert find_last_checkpoint(run.output) is None


def wait_for_exit(pids, timeout=10):
    deadline = time.monotonic() + timeout
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            while "zombie" not in Path(f"/proc/{pid}/status").read_text():
                assert time.monotonic() < deadline, f"Process {pid} is still running"
                time.sleep(0.01)


def test_train_command_locks_directory_and_saves_on_group_sigterm(run, scene_data):
    long_run = {"SOLVER.MAX_ITER": 9999, "DATALOADER.NUM_WORKERS": 1, "OUTPUT_DIR": run.output}
    arguments = build_tiny_arguments({**scene_data, **TINY_RESNET_OVERRIDES, **long_run})
    with subprocess.Popen(
        [sys.executable, "-m", "udaplugins", "train", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert any("iter: 1 " in line for line in process.stdout)
            with pytest.raises(RetryableError, match="Another run holds"):
                run(resume=True)
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            os.killpg(process.pid, signal.SIGTERM)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 143 and "Stopped by SIGTERM" in output
    assert "Traceback" not in output
    assert len(children) == 3  # A worker for each domain, and the resource tracker
    wait_for_exit(children)
    saved = ModelFile.read(find_last_checkpoint(run.output)).trainer_state["iteration"]
    assert saved == read_metrics(run.output)[-1]["iteration"]


def test_train_runs_in_unguarded_script_that_exits_on_uncaught_error(scene_data, tmp_path):
    settings = {
        **scene_data,
        **TINY_RESNET_OVERRIDES,
        "DATASETS.TRAIN": "mine",
        "DATALOADER.NUM_WORKERS": 4,
        "SOLVER.MAX_ITER": 1,
        "TEST.PANOPTIC_EVALUATOR": "COCOPanopticEvaluator",  # It starts a process pool.
        "OUTPUT_DIR": tmp_path,
    }
    script = [sys.executable, "-m", "tests.engine.unguarded_script", scene_data["DATASETS.TRAIN"]]
    result = subprocess.run(
        [*script, *build_tiny_arguments(settings)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        start_new_session=True,  # The script signals its whole process group.
        timeout=300,
    )
    assert result.stderr.endswith("RuntimeError: uncaught while the workers are alive\n")
    assert result.returncode == 1 and result.stderr.count("Traceback") == 1
    assert result.stdout.count("script started") == 1 and "panoptic_seg" in result.stdout


def test_resume_removes_temporary_files(run, uninterrupted_run, inject_in_third_step):
    inject_in_third_step(lambda step: sys.exit())
    with pytest.raises(SystemExit):
        run({"SOLVER.CHECKPOINT_PERIOD": 1})
    for name in ("last_checkpoint", "model_0000001.pth"):
        (run.output / name).unlink()
    (run.output / ".partial-x").mkdir()
    with (run.output / "metrics.json").open("a") as metrics:
        metrics.write('{"iteration": 2, "lo')
    with pytest.raises(InputError, match="--resume"):
        run()
    run(resume=True)
    assert_same_checkpoint(run.output, uninterrupted_run)
    assert [line["iteration"] for line in read_metrics(run.output)] == [*range(STEPS), STEPS - 1]
    assert not list(run.output.glob(".partial*"))


def test_train_keeps_run_without_checkpoint(run, inject_in_third_step):
    inject_in_third_step(lambda step: sys.exit())
    with pytest.raises(SystemExit):
        run()
    with pytest.raises(InputError, match="already holds a run"):
        run()


def test_full_disk_keeps_last_checkpoint(run, uninterrupted_run, inject_in_third_step, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    inject_in_third_step(lambda step: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1])))
    try:
        with pytest.raises(
            RetryableError, match=r"Cannot write .*model_0000003.pth.*Free disk space"
        ):
            run({"SOLVER.CHECKPOINT_PERIOD": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Traceback" not in "".join(capsys.readouterr())
    assert [path.name for path in run.output.rglob("*.pth")] == ["model_0000001.pth"]
    run(resume=True)
    assert_same_checkpoint(run.output, uninterrupted_run)


@pytest.mark.parametrize("role", ["DATASETS.TRAIN", "DATASETS.TARGET"])
def test_train_saves_and_names_file_corrupted_during_run(
    run, settings, uninterrupted_run, inject_in_third_step, tmp_path, role
):
    directory = shutil.copytree(settings[role], tmp_path / "data")
    inject_in_third_step(
        lambda step: [os.truncate(path, 99) for path in directory.glob("images/*")] and {}
    )
    with pytest.raises(InputError, match=rf"{directory}/images/\d+.png is damaged.*after 3 steps"):
        run({role: directory})
    run(resume=True)
    assert_same_checkpoint(run.output, uninterrupted_run)


@pytest.mark.parametrize(
    ("loss", "name"),
    [(lambda w: w.sum() * torch.nan, "loss_odd"), (lambda w: (0 * w).sqrt().sum(), "the gradient")],
)
def test_divergence_does_not_change_weights(run, inject_in_third_step, loss, name):
    students = []

    def add_non_finite_loss(step):
        students.append(step.student)
        return {"loss_odd": loss(step.student.sem_seg_head.predictor.bias)}

    inject_in_third_step(add_non_finite_loss)
    with pytest.raises(
        DivergenceError, match=rf"step 2: {name} became.*TRAIN/images.*TARGET/images"
    ):
        run({"SOLVER.CHECKPOINT_PERIOD": 2})
    saved = ModelFile.read(find_last_checkpoint(run.output)).weights
    assert all(torch.equal(p, saved[name]) for name, p in students[0].named_parameters())


def test_train_saves_before_periodic_evaluation(run, settings, inject_in_third_step, tmp_path):
    directory = shutil.copytree(settings["DATASETS.TEST"], tmp_path / "test")
    inject_in_third_step(lambda step: os.truncate(directory / "images/0001.png", 0))
    with pytest.raises(InputError, match=r"0001\.png is damaged"):
        run({"DATASETS.TEST": directory, "TEST.EVAL_PERIOD": 4})
    assert find_last_checkpoint(run.output).name == "model_0000003.pth"


@pytest.mark.parametrize("file", ["images/0001.png", "panoptic/0001.png"])
def test_train_finds_corrupt_test_set_before_first_step(run, settings, tmp_path, file):
    directory = shutil.copytree(settings["DATASETS.TEST"], tmp_path / "test")
    run({"DATASETS.TEST": directory, "SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path / "intact"})
    os.truncate(directory / file, 200)
    with pytest.raises(InputError, match=f"{file} is damaged"):
        run({"DATASETS.TEST": directory})
    assert not (run.output / "metrics.json").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"MODEL.SEM_SEG_HEAD.DILATIONS": [1, 2, 3]}, r"DILATIONS \[2, 4, 8\], not \[1, 2, 3\]"),
        ({"MODEL.BACKBONE.NAME": "MixTransformer"}, "NAME 'TimmBackbone', not 'MixTransformer'"),
        ({"MODEL.RPN.BBOX_REG_WEIGHTS": [2, 2, 1, 1]}, "RPN.BBOX_REG_WEIGHTS"),
        ({"SOLVER.OPTIMIZER": "SGD"}, "OPTIMIZER 'AdamW', not 'SGD'"),
    ],
)
def test_resume_rejects_other_architecture(run, uninterrupted_run, changes, message):
    shutil.copytree(uninterrupted_run, run.output)
    with pytest.raises(InputError, match=message):
        run({**changes, "SOLVER.MAX_ITER": 9}, resume=True)
    assert (run.output / "config.yaml").read_text() == (
        uninterrupted_run / "config.yaml"
    ).read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda first, second: first.update(isthing=1), "only one of them has instances of road"),
        (lambda a, b: (b.update(name=a["name"]), a.update(name="sky")), "road are in another"),
    ],
)
def test_resume_rejects_other_classes(run, uninterrupted_run, settings, tmp_path, change, message):
    def update_categories(content):
        categories = {category["name"]: category for category in content["categories"]}
        change(categories["road"], categories["sky"])

    shutil.copytree(uninterrupted_run, run.output)
    rewrite_json(
        source := shutil.copytree(settings["DATASETS.TRAIN"], tmp_path / "source"),
        update_categories,
    )
    with pytest.raises(InputError, match=message):
        run({"DATASETS.TRAIN": source}, resume=True)


def test_resume_logs_other_changed_settings(run, uninterrupted_run):
    shutil.copytree(uninterrupted_run, run.output)
    run({"SOLVER.MAX_ITER": STEPS + 1, "MODEL.FUSION.SCORE_THRESHOLD": 0.7}, resume=True)
    assert "SOLVER.MAX_ITER 6, not 7" in (run.output / "log.txt").read_text()
    assert read_metrics(run.output)[-1]["iteration"] == STEPS
