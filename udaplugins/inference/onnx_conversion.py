"""Converting a model to ONNX."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path

import onnx_ir
import torch
from detectron2.structures import ImageList
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch import Tensor, nn

from udaplugins.inference.onnx_loops import TRANSLATIONS, op
from udaplugins.modeling import ImageSizes, Segmenter, patch_same_padding, to_symbolic_size
from udaplugins.structures import pad_to
from udaplugins.utils import InputError, write_atomically

_OUTPUT_SHAPES = {
    "panoptic": ["output_height", "output_width"],
    "classes": ["segments"],
    "scores": ["segments"],
    "semantic": ["output_height", "output_width"],
}
# No pixel is computed, so a large example is free. It keeps every dimension, DINOv2's window
# counts included, above 1, which `torch.export` would treat as a constant.
_EXAMPLE_SIZE = (4150, 6210)


def write_onnx_file(model: Segmenter, path: Path, metadata: dict[str, str]) -> None:
    if path.exists() and not _is_earlier_export(path):
        raise InputError(f"{path} exists, and is not an export of udaplugins. Choose another name.")
    with write_atomically(path) as temporary_path, _suppress_diagnostics():
        try:
            onnx_model = _convert_to_onnx(OnnxExportWrapper(model).eval())
        except torch.onnx.OnnxExporterError as error:
            raise InputError(f"Cannot export to {path}: {_describe_root_cause(error)}") from error
        _reduce_graph(onnx_model)
        for value, shape in zip(onnx_model.graph.outputs, _OUTPUT_SHAPES.values(), strict=True):
            value.shape = onnx_ir.Shape(shape)
        onnx_model.metadata_props.update(metadata)
        onnx_ir.save(onnx_model, temporary_path, format="protobuf")


def _is_earlier_export(path: Path) -> bool:
    with suppress(Exception):  # Protobuf has error classes of its own.
        return "white_level" in onnx_ir.load(path, format="protobuf").metadata_props
    return False


class OnnxExportWrapper(nn.Module):
    """For export only: its loops over instances cannot run in PyTorch."""

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Segment an (H, W, 3) uint8 RGB image into outputs of `size`, (height, width).

        Returns:
            Segment ids, 0 for void; the class id and the score of each segment, from id 1; and
            the semantic head's class ids.
        """
        model, image_size = self.model, (image.shape[0], image.shape[1])
        sizes = ImageSizes(image_size, model.get_padded_size([image_size]), to_symbolic_size(size))
        # The cast comes first, because TensorRT has no uint8 Transpose.
        centered = image.float().permute(2, 0, 1) - model.pixel_mean
        images = pad_to(centered[None], sizes.padded) + model.pixel_mean
        features = model.extract_features(ImageList(images, [image_size]))
        fused, semantic_map = model.trace_prediction(features, sizes)
        return fused.segment_map, fused.class_ids.int(), fused.scores, semantic_map.int()


def _convert_to_onnx(wrapper: OnnxExportWrapper) -> onnx_ir.Model:
    image = torch.empty(*_EXAMPLE_SIZE, 3, dtype=torch.uint8)
    with torch.no_grad(), patch_same_padding():
        program = torch.onnx.export(
            wrapper,
            (image, torch.tensor(_EXAMPLE_SIZE)),
            input_names=["image", "size"],
            output_names=list(_OUTPUT_SHAPES),
            dynamic_shapes={"image": {0: "height", 1: "width"}, "size": None},
            opset_version=op.version,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program.model


def _reduce_graph(model: onnx_ir.Model) -> None:
    """Optimize without the exporter's slow pattern rewriting, which runtimes do on loading."""
    passes.InlinePass()(model)
    passes.RemoveUnusedNodesPass()(model)
    fold_constants(model, onnx_shape_inference=True)
    for graph_pass in (
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # Its stack traces contain local paths.
    ):
        graph_pass(model)


@contextmanager
def _suppress_diagnostics() -> Iterator[None]:
    """Discard the exporter's warnings, logs, and the partial graph that it prints on failure."""
    previous_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__
