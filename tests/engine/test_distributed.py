"""Two processes on loopback. Starting them is slow, so many tests share each launch."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model

from tests.engine import ranks
from tests.engine.sync_batch_norm import simulate_gpu_batch_norms
from tests.support import (
    ROOT,
    TINY_DECODER_OVERRIDES,
    TINY_RESNET_OVERRIDES,
    TOY_CLASSES,
    assert_same_checkpoint,
    build_tiny_arguments,
    build_tiny_config,
    read_metrics,
    rewrite_json,
    write_coco_directory,
)
from udaplugins.distributed import convert_batch_norms
from udaplugins.engine import evaluate
from udaplugins.engine.output_directory import find_last_checkpoint
from udaplugins.evaluation import DIAGNOSTIC_PREFIX

TEST_OBJECTIVES = ["SampleRecorder", "MeanColorRegression"]
NETWORKS = {
    "top-down": {},
    "bottom-up": {"MODEL.INSTANCE_HEAD.NAME": "BottomUpInstanceHead"},
    "edge": {"MODEL.EDGE_HEAD.ENABLED": True},
    "ddp": {},
}
# With the norm conversion that GPUs get
SYNCHRONIZED_NETWORKS = {
    "top-down": {
        "MODEL.FPN.NORM": "BN",
        "MODEL.ROI_MASK_HEAD.NORM": "SyncBN",
        "MODEL.ACTIVATION_CHECKPOINTING": True,
    },
    "bottom-up": NETWORKS["bottom-up"],
    "edge": NETWORKS["edge"],
    # The mask head, objectives and teacher of small/best.yaml
    "instance mix": {
        "MODEL.ROI_MASK_HEAD.NORM": "BN",
        "UDA.OBJECTIVES": ["ColorMatching", "InstanceMix", *TEST_OBJECTIVES],
        "UDA.TEACHER.HEAD_STATISTICS": "running",
        "UDA.TARGET_ONLY_SHARE": 0.5,
    },
}
STEPS = 2
OBJECTIVES = ["FeatureDistance", "SelfTraining"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_module(arguments, **variables):
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        env={**os.environ, **loopback, **variables},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_processes(*processes):
    """Return each process's exit code and output."""
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(p.returncode, output) for p, output in zip(processes, outputs, strict=True)]


def run_on_two_nodes(plan, file):
    """Run ranks.py under two torchrun commands, each with its own cache as on two machines."""
    file.write_text(json.dumps(plan, default=str))
    rendezvous = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    nodes = [
        start_module(
            ["torch.distributed.run", *rendezvous, f"--node-rank={i}", "-m", ranks.__name__, file],
            XDG_CACHE_HOME=str(file.parent / f"cache{i}"),
        )
        for i in range(2)
    ]
    return wait_for_processes(*nodes)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("distributed")


@pytest.fixture(scope="module")
def plan(directory, scene_data, finished_run):
    # One image has a thing and one has none, so in each step one process finds no instance, and
    # no cell for the feature distance.
    ids = np.ones((64, 96), int)
    with_thing = ids + (np.indices(ids.shape) < 40).all(axis=0)
    segments = [{"id": 1, "category_id": 0}, {"id": 2, "category_id": 1}]
    categories = [{"id": 0, "name": "road", "isthing": 0}, {"id": 1, "name": "car", "isthing": 1}]
    frames = [("a.png", with_thing, segments), ("b.png", ids, segments[:1])]
    common = {
        **TINY_RESNET_OVERRIDES,
        "UDA.OBJECTIVES": OBJECTIVES + TEST_OBJECTIVES,
        "OUTPUT_DIR": directory / "steps",
    }
    imbalanced = {
        **common,
        "DATASETS.TRAIN": write_coco_directory(directory / "imbalanced", categories, frames),
        "DATASETS.TARGET": scene_data["DATASETS.TARGET"],
        "DATALOADER.RARE_CLASS_SAMPLING.ENABLED": False,
        "UDA.FEATURE_DISTANCE.CLASSES": [],
        "SOLVER.MAX_ITER": STEPS,
    }
    steps = {name: {**imbalanced, **settings} for name, settings in NETWORKS.items()}
    steps["rare"] = {**scene_data, **common}
    steps["mask transformer"] = (
        imbalanced
        | TINY_DECODER_OVERRIDES
        | {
            "MODEL.META_ARCHITECTURE": "MaskTransformer",
            "MODEL.MASK_TRANSFORMER.MIN_VISIBLE_SHARE": 0,
            "UDA.OBJECTIVES": ["MCPanDA", *TEST_OBJECTIVES],
            "UDA.TEACHER.SCORE_THRESHOLD": 0,
            "UDA.MC_PANDA.THRESHOLD_MOMENTUM": 0.5,
        }
    )
    steps["store"] = imbalanced | {
        "UDA.OBJECTIVES": ["InstanceMix", *TEST_OBJECTIVES],
        "UDA.STORE.NUM_IMAGES": 3,
        "UDA.STORE.SAM_WEIGHTS": "facebook/sam2.1-hiera-tiny",
        "UDA.STORE.SAM_ZOOM": 1.0,
        "UDA.STORE.MIN_SCORE": 0.0,
        "MODEL.FUSION.SCORE_THRESHOLD": 0.0,
        "MODEL.INSTANCE_HEAD.IGNORE_VOID": True,
    }

    # Five images, of which the first and last would share a file name in the predictions
    five_images = shutil.copytree(scene_data["DATASETS.TARGET"], directory / "five_images")
    (five_images / "images/0004.png").rename(five_images / "images/0000.jpg")
    rewrite_json(five_images, lambda content: content["images"][4].update(file_name="0000.jpg"))
    single_image = shutil.copytree(scene_data["DATASETS.TEST"], directory / "single_image")
    rewrite_json(
        single_image, lambda content: [content[key].pop() for key in ("images", "annotations")]
    )
    scoring = {
        "MODEL.WEIGHTS": finished_run / "model_final.pth",
        "MODEL.FUSION.SCORE_THRESHOLD": 0,
        "DATASETS.TEST": [five_images, single_image],
        "TEST.SAVE_PREDICTIONS": True,
        "OUTPUT_DIR": directory / "scored",
    }
    panopticapi = {
        "TEST.PANOPTIC_EVALUATOR": "COCOPanopticEvaluator",
        "OUTPUT_DIR": directory / "panopticapi",
    }
    run = {**steps["rare"], "SOLVER.MAX_ITER": 5, "SOLVER.CHECKPOINT_PERIOD": 2}
    run["UDA.OBJECTIVES"] = [*OBJECTIVES, "SampleRecorder"]
    return {
        "steps": steps,
        "synchronized_steps": {
            name: {**imbalanced, **settings} for name, settings in SYNCHRONIZED_NETWORKS.items()
        },
        # Only rank 0 computes the diagnostics, and has no shard of the one test image.
        "synchronized_run": {
            **steps["rare"],
            "DATASETS.TEST": single_image,
            "TEST.EVAL_PERIOD": 1,
            "UDA.SIGNS.PERIOD": 1,
            "UDA.SIGNS.NUM_IMAGES": 1,
            "OUTPUT_DIR": directory / "synchronized",
        },
        "evaluate": [scoring, {**scoring, **panopticapi}],
        "train": [
            (None, {**run, "OUTPUT_DIR": directory / "uninterrupted"}),
            (3, {**run, "OUTPUT_DIR": directory / "killed"}),
        ],
    }


@pytest.fixture(scope="module")
def node_exits(plan, directory):
    return run_on_two_nodes(plan, directory / "plan.json")


@pytest.fixture(scope="module")
def results(node_exits, directory):
    assert (directory / "plan.json.0").exists() and (directory / "plan.json.1").exists(), node_exits
    return [torch.load(directory / f"plan.json.{rank}") for rank in range(2)]


@pytest.fixture
def one_thread():
    """Match the ranks' thread count, which affects the rounding of sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run_accumulated(plan, one_thread, tmp_path):
    """Run a network's steps in this process, with one micro-batch for each rank."""
    changes = {"SOLVER.ACCUMULATION_STEPS": 2, "OUTPUT_DIR": tmp_path}
    return lambda network: ranks.run_steps(plan["steps"][network] | changes)


@pytest.mark.parametrize(
    "network", [*NETWORKS, *(f"synchronized {name}" for name in SYNCHRONIZED_NETWORKS)]
)
def test_ranks_stay_equal_with_one_all_reduce_per_step(results, network):
    first, second = (result[network] for result in results)
    for part in ("gradient", "student", "teacher", "color"):
        torch.testing.assert_close(first[part], second[part], atol=0, rtol=0)
    # InstanceMix also exchanges its thresholds.
    expected_count = STEPS * (1 + ("instance mix" in network))
    assert first["all_reduce_count"] == second["all_reduce_count"] == expected_count
    for samples in zip(first["samples"], second["samples"], strict=True):
        assert {sample["instance_count"] for sample in samples} == {0, 1}


@pytest.mark.parametrize(
    ("network", "expected_heads"),
    [("top-down", {"fpn"}), ("bottom-up", {"decoder"}), ("instance mix", set())],
)
def test_trainer_synchronizes_only_dense_norms(results, network, expected_heads):
    paths = [
        name.split(".") for name in results[0][f"synchronized {network}"]["synchronized_norms"]
    ]
    assert {"backbone", "sem_seg_head"} <= {path[0] for path in paths}
    assert {path[1] for path in paths if path[0] == "instance_head"} == expected_heads


def test_train_with_synchronized_norms_runs_diagnostics_and_evaluation(results, plan):
    lines = read_metrics(plan["synchronized_run"]["OUTPUT_DIR"])
    for key in ("sem_seg/mIoU", f"{DIAGNOSTIC_PREFIX}confidence"):
        assert [line["iteration"] for line in lines if key in line] == [0, 1]


def test_average_gradients_equalizes_batch_norm_buffers(results):
    first, second = (result["uneven_norm"] for result in results)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first["num_batches_tracked"] == 2 and first["running_mean"].all()


@pytest.mark.parametrize("network", ["top-down", "bottom-up", "edge", "rare"])
def test_averaged_gradient_equals_accumulated_gradient(results, run_accumulated, network):
    expected = run_accumulated(network)
    torch.testing.assert_close(results[0][network]["gradient"], expected["gradient"])
    samples = expected["samples"]
    assert [result[network]["samples"] for result in results] == [samples[::2], samples[1::2]]
    assert samples[0]["checksum"] != samples[1]["checksum"]


@pytest.mark.parametrize("network", ["top-down", "ddp"])
def test_objective_parameter_is_trained_and_saved_as_in_one_process(
    results, run_accumulated, network
):
    expected, name = run_accumulated("top-down"), "MeanColorRegression.color"
    assert expected["color"] > 0  # Rank 0 initializes it to 0.
    for actual in (result[network] for result in results):
        torch.testing.assert_close(actual["gradient"][name], expected["gradient"][name])
        for key in ("color", "saved_color_moments"):
            torch.testing.assert_close(actual[key], expected[key], atol=0, rtol=1e-5)
        assert torch.equal(actual["saved_color"], actual["color"])


def test_ranks_with_mask_transformer_stay_equal(results):
    first, second = (result["mask transformer"] for result in results)
    for part in ("gradient", "student", "teacher"):
        torch.testing.assert_close(first[part], second[part], atol=0, rtol=0)
    # The gradients, the thresholds, and each domain's sum of mask weights
    assert first["all_reduce_count"] == second["all_reduce_count"] == 4 * STEPS


def test_ranks_share_pseudo_label_store(results):
    first, second = (result["store"] for result in results)
    assert len(first["store"]["labels"]) == 3  # One from rank 0, and two from rank 1
    for part in ("store", "student", "teacher"):
        torch.testing.assert_close(first[part], second[part], atol=0, rtol=0)


def test_class_pixels_are_counted_only_on_rank_0(results, directory):
    caches = [directory / f"cache{rank}/udaplugins/class-pixels" for rank in range(2)]
    assert [len(list(cache.glob("*.npy"))) for cache in caches] == [1, 0]


@pytest.mark.parametrize("index", [0, 1], ids=["builtin", "panopticapi"])
def test_distributed_evaluation_equals_single_process(results, plan, one_thread, tmp_path, index):
    settings = plan["evaluate"][index]
    evaluate(build_tiny_config({**settings, "OUTPUT_DIR": tmp_path}))
    (actual,), (expected,) = (read_metrics(run) for run in (settings["OUTPUT_DIR"], tmp_path))
    for key in [key for key, value in expected.items() if isinstance(value, str)]:
        assert actual.pop(key) == expected.pop(key)
    assert actual == pytest.approx(expected, rel=1e-12) and expected["five_images/sem_seg/mIoU"] > 0
    files = [path.relative_to(tmp_path) for path in tmp_path.glob("inference/*/**/*.*")]
    assert len(files) == 5 + 1 + 2
    for file in files:
        assert (settings["OUTPUT_DIR"] / file).read_bytes() == (tmp_path / file).read_bytes()


def test_killed_rank_is_reported_and_run_resumes_bit_for_bit(node_exits, plan, directory):
    (exit_code, output), (killed_exit_code, _) = node_exits
    assert (
        exit_code and killed_exit_code and "udaplugins: error: Rank 0 lost its connection" in output
    )
    assert find_last_checkpoint(directory / "killed").name == "model_0000001.pth"

    # Resume with --num-machines instead of torchrun.
    settings = {**plan["train"][1][1], "UDA.OBJECTIVES": OBJECTIVES}
    command = ["udaplugins", "train", "--resume", "--num-machines=2"]
    command += [f"--dist-url=tcp://127.0.0.1:{find_free_port()}", *build_tiny_arguments(settings)]
    resumed = wait_for_processes(
        *(start_module([*command, f"--machine-rank={i}"]) for i in range(2))
    )
    assert [exit_code for exit_code, _ in resumed] == [0, 0], resumed
    assert_same_checkpoint(directory / "killed", directory / "uninterrupted")
    assert read_metrics(directory / "killed")[-1] == read_metrics(directory / "uninterrupted")[-1]


def test_launcher_forwards_signal_and_ranks_save(scene_data, tmp_path):
    long_run = {"SOLVER.MAX_ITER": 9999, "DATALOADER.NUM_WORKERS": 1, "OUTPUT_DIR": tmp_path}
    arguments = build_tiny_arguments({**scene_data, **TINY_RESNET_OVERRIDES, **long_run})
    process = start_module(["udaplugins", "train", "--num-gpus=2", *arguments])
    lines = iter(process.stdout)
    has_two_ranks = any("in 2 processes" in line for line in lines)
    has_stepped = any("iter: 1 " in line for line in lines)
    # A signal to the process group would reach this child too, but hide a failure to forward it.
    for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        if "resource_tracker import" in Path(f"/proc/{child}/cmdline").read_text():
            os.kill(int(child), signal.SIGUSR1)
    process.send_signal(signal.SIGUSR1)
    ((exit_code, output),) = wait_for_processes(process)
    assert has_two_ranks and has_stepped and exit_code == 128 + signal.SIGUSR1
    assert output.count("Stopped by SIGUSR1") == 1 and "Traceback" not in output
    assert (
        find_last_checkpoint(tmp_path).stem
        == f"model_{read_metrics(tmp_path)[-1]['iteration']:07d}"
    )


@pytest.mark.parametrize("encoder", ["test_resnet", "test_efficientnet"])
def test_convert_batch_norms_preserves_outputs_and_frozen_layers(encoder):
    settings = {"MODEL.BACKBONE.NAME": "TimmBackbone", "MODEL.TIMM.NAME": encoder}
    model = build_model(build_tiny_config(settings, TOY_CLASSES))
    images = torch.rand(2, 3, 64, 64) * 255
    keys, features = list(model.state_dict()), model.backbone(images)
    with simulate_gpu_batch_norms():
        convert_batch_norms(model, model.get_per_instance_modules())
        convert_batch_norms(model, model.get_per_instance_modules())  # As in a second trainer
    assert list(model.train().state_dict()) == keys
    torch.testing.assert_close(model.backbone(images), features)
    norms = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.SyncBatchNorm)}
    assert {name.split(".")[0] for name, norm in norms.items() if norm.training} == {"sem_seg_head"}
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize("norm", ["SyncBN", "naiveSyncBN"])
def test_convert_batch_norms_makes_configured_sync_norms_local_on_cpu(norm):
    settings = {
        **TINY_RESNET_OVERRIDES,
        "MODEL.ROI_MASK_HEAD.NORM": norm,
        "MODEL.SEM_SEG_HEAD.NORM": norm,
    }
    model = build_model(build_tiny_config(settings, TOY_CLASSES))
    tensors = model.state_dict(keep_vars=True)
    convert_batch_norms(model, model.get_per_instance_modules())
    converted = model.state_dict(keep_vars=True)
    assert list(converted) == list(tensors) and all(converted[k] is tensors[k] for k in tensors)
    assert not any("Sync" in type(module).__name__ for module in model.modules())
    assert len(model.instance_head.roi_heads.mask_head.layers(torch.zeros(0, 8, 14, 14))) == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_train_runs_on_two_gpus(scene_data, tmp_path):
    arguments = build_tiny_arguments({**scene_data, "MODEL.DEVICE": "cuda", "OUTPUT_DIR": tmp_path})
    ((exit_code, output),) = wait_for_processes(
        start_module(["udaplugins", "train", "--num-gpus=2", *arguments])
    )
    assert exit_code == 0, output
    assert "panoptic_seg/PQ" in read_metrics(tmp_path)[-1]
