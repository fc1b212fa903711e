"""The source changes with which Detectron2 0.6 and fvcore run uncompiled on current PyTorch."""

from importlib.resources import files

# Increase this with any change to the installed files, so that older installations are replaced.
PATCH_REVISION = 1

# The archive is pinned by its checksum, so each original text is known to occur.
REPLACEMENTS = {
    # torch 2.16 has no torch.jit.script.
    "detectron2/modeling/box_regression.py": {"@torch.jit.script\n": ""},
    # The fast COCO scorer is compiled. pycocotools computes the same scores.
    "detectron2/evaluation/coco_evaluation.py": {
        "self._use_fast_impl = use_fast_impl": "self._use_fast_impl = False",
        "(COCOeval_opt if use_fast_impl else COCOeval)(": "COCOeval(",
    },
    # The extension registers this operator. Without it, raise the stub's error.
    "detectron2/layers/nms.py": {
        "import torch\n": "import torch\nfrom detectron2 import _C\n",
        "torch.ops.detectron2.nms_rotated(": "_C.nms_rotated(",
    },
    # setuptools has dropped pkg_resources.
    "detectron2/model_zoo/model_zoo.py": {
        "import pkg_resources\n": "",
        'pkg_resources.resource_filename(\n        "detectron2.model_zoo",': (
            "os.path.join(\n        os.path.dirname(__file__),"
        ),
    },
}


def patch_detectron2_sources(sources: dict[str, bytes]) -> dict[str, bytes]:
    stub = files("udaplugins.installer").joinpath("extension_stub.py").read_bytes()
    patched = {**sources, "detectron2/_C.py": stub}
    for path, replacements in REPLACEMENTS.items():
        for original, replacement in replacements.items():
            patched[path] = patched[path].replace(original.encode(), replacement.encode())
        # The Apache License requires a notice in each modified file.
        patched[path] += b"\n# Modified by `udaplugins install-detectron2`.\n"
    return patched


def patch_focal_loss_source(source: bytes) -> bytes:
    """Bind the `_jit` names in fvcore/nn/focal_loss.py to the unscripted functions."""
    return source.replace(b"torch.jit.script(", b"(")
