"""Installed as `detectron2._C`, in place of the compiled extension, by udaplugins."""

from typing import NoReturn


def get_compiler_version() -> str:
    return "not compiled (installed by udaplugins)"


def get_cuda_version() -> str:
    return "not available"


def has_cuda() -> bool:
    return False


def _raise_not_compiled(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "Rotated boxes, deformable convolutions and COCOeval_opt need Detectron2's compiled "
        "extension, which `udaplugins install-detectron2` omits. To use them, run "
        "`pip uninstall detectron2` and build Detectron2 from source."
    )


box_iou_rotated = nms_rotated = _raise_not_compiled
roi_align_rotated_forward = roi_align_rotated_backward = _raise_not_compiled
deform_conv_forward = deform_conv_backward_input = deform_conv_backward_filter = _raise_not_compiled
modulated_deform_conv_forward = modulated_deform_conv_backward = _raise_not_compiled
InstanceAnnotation = COCOevalEvaluateImages = COCOevalAccumulate = _raise_not_compiled
