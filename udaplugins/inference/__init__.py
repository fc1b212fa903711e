"""Running a trained model: the inference pipeline, `Predictor` and ONNX export."""

from udaplugins.inference.batch_prediction import predict_files
from udaplugins.inference.export import export_onnx
from udaplugins.inference.inputs import find_inputs
from udaplugins.inference.pipeline import InferenceOptions, InferencePipeline
from udaplugins.inference.predictor import PredictionResult, Predictor
from udaplugins.inference.selection import select_images
from udaplugins.inference.sliding_window import split_into_windows
