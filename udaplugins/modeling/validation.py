"""Checking that a config's components and device are available."""

import os
import re
import subprocess
import sys

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, SEM_SEG_HEADS_REGISTRY

from udaplugins.config import PLUGIN_HINT, get_value
from udaplugins.modeling.heads.instance_head import INSTANCE_HEAD_REGISTRY
from udaplugins.modeling.meta_arch.segmenter import Segmenter
from udaplugins.modeling.postprocess.fusion import FUSION_REGISTRY
from udaplugins.utils import InputError, check_choice

_NVIDIA_SMI_TIMEOUT_SECONDS = 10
_GPU_LINE = re.compile(r"^(.+), ([\d.]+)$", re.MULTILINE)
_TORCH_BUILDS_URL = "https://pytorch.org/get-started/locally/"


def check_model_config(cfg: CfgNode) -> None:
    segmenters = [
        name for name, x in META_ARCH_REGISTRY if isinstance(x, type) and issubclass(x, Segmenter)
    ]
    choices = {
        "MODEL.META_ARCHITECTURE": segmenters,
        "MODEL.BACKBONE.NAME": list(dict(BACKBONE_REGISTRY)),
        "MODEL.SEM_SEG_HEAD.NAME": list(dict(SEM_SEG_HEADS_REGISTRY)),
        "MODEL.INSTANCE_HEAD.NAME": [*dict(INSTANCE_HEAD_REGISTRY), ""],
        "MODEL.FUSION.NAME": list(dict(FUSION_REGISTRY)),
    }
    for key, names in choices.items():
        check_choice(key, get_value(cfg, key), names, PLUGIN_HINT)
    for name in ("USE_FED_LOSS", "USE_SIGMOID_CE"):
        if cfg.MODEL.ROI_BOX_HEAD[name] and name not in get_cfg().MODEL.ROI_BOX_HEAD:
            raise InputError(
                f"MODEL.ROI_BOX_HEAD.{name} is True, but the installed Detectron2 does not "
                "implement it. Install Detectron2's git main, or train with it set to False."
            )
    try:
        torch.empty(0, device=cfg.MODEL.DEVICE)
    except (RuntimeError, AssertionError) as error:
        hint = describe_gpu_problem() or "Set it to cpu."
        message = f"MODEL.DEVICE {cfg.MODEL.DEVICE!r} is not available here. {hint}"
        raise InputError(message) from error


def describe_gpu_problem() -> str | None:
    """Return the cause and the fix if torch cannot use a visible NVIDIA GPU, otherwise None."""
    if torch.cuda.is_available():
        return _describe_missing_kernels()
    output = _run_nvidia_smi()
    if "version mismatch" in output and not _is_every_gpu_hidden(gpu_count=sys.maxsize):
        return (
            "torch cannot use the GPU: the loaded NVIDIA driver and its libraries differ in "
            "version. Reboot to finish the driver update."
        )
    gpus = _GPU_LINE.findall(output)
    if not gpus or _is_every_gpu_hidden(len(gpus)):
        return None
    name, driver_version = gpus[0]
    summary = f"torch {torch.__version__} cannot use the GPU ({name})"
    if torch.version.cuda is None:
        return (
            f"{summary}: it is built without CUDA. "
            f"Reinstall torch and torchvision as CUDA builds: {_TORCH_BUILDS_URL}"
        )
    try:
        torch.cuda.init()  # Raises the error that is_available() suppresses.
    except RuntimeError as error:
        if "too old" in str(error):
            return (
                f"{summary}: NVIDIA driver {driver_version} is too old for CUDA "
                f"{torch.version.cuda}. Update the driver, or reinstall torch and torchvision as "
                f"builds for the CUDA version that nvidia-smi shows: {_TORCH_BUILDS_URL}"
            )
        cause = " ".join(str(error).split()).rstrip(".")
        return (
            f"{summary}: CUDA {torch.version.cuda} does not initialize ({cause}). "
            f"Check the installation of NVIDIA driver {driver_version}, and reboot after an update."
        )
    return None


def _run_nvidia_smi() -> str:
    """Return an error, or a "name, driver version" line for each GPU, even a hidden one."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS
        ).stdout
    except OSError, subprocess.TimeoutExpired:
        return ""


def _is_every_gpu_hidden(gpu_count: int) -> bool:
    # CUDA reads the list up to its first invalid entry, such as "" or -1.
    first_entry = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    is_valid_index = first_entry.isdecimal() and int(first_entry) < gpu_count
    return not (is_valid_index or first_entry.startswith(("GPU-", "MIG-")))


def _describe_missing_kernels() -> str | None:
    architectures = torch.cuda.get_arch_list()
    if torch.version.cuda is None or not architectures:  # ROCm has no compute capabilities.
        return None
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        if not any(_is_compatible(architecture, major, minor) for architecture in architectures):
            return (
                f"torch {torch.__version__} cannot use GPU {index} "
                f"({torch.cuda.get_device_name(index)}): it has no kernels for compute capability "
                f"{major}.{minor}, only for {', '.join(architectures)}. Set MODEL.DEVICE cpu, or "
                f"reinstall torch and torchvision as builds for sm_{major}{minor}: "
                f"{_TORCH_BUILDS_URL}"
            )
    return None


def _is_compatible(architecture: str, major: int, minor: int) -> bool:
    """Binary code (sm_86) runs on later minor versions, and PTX (compute_86) on all later ones."""
    built_major, built_minor = divmod(int(re.sub(r"\D", "", architecture)), 10)
    is_portable = architecture.startswith("compute_") or built_major == major
    return is_portable and (built_major, built_minor) <= (major, minor)
