"""Writing a labeled dataset in another format."""

from collections.abc import Sequence
from pathlib import Path

from udaplugins.data.dataset import LabeledDataset
from udaplugins.data.dataset_writer import (
    SourceFile,
    WriteSummary,
    create_writers,
    open_dataset_writer,
)
from udaplugins.data.images import read_image_size
from udaplugins.utils import InputError, create_progress_bar


def convert_dataset(
    dataset: LabeledDataset, directory: Path, format_names: Sequence[str], overwrite: bool = False
) -> WriteSummary:
    """Write each label and a copy of its image. A record that fails does not stop the others."""
    root = directory.resolve()
    label_directories = {Path(x["label_file_name"]).parent for x in dataset.records}
    if any(path.resolve().is_relative_to(root) for path in label_directories):
        raise InputError(f"{directory} holds the labels to convert. Choose another --output.")
    writers = create_writers(directory, dataset.classes, format_names)
    sources = [SourceFile(Path(record["file_name"])) for record in dataset.records]
    origin = {"dataset": dataset.compute_fingerprint()}
    with open_dataset_writer(directory, writers, origin, sources, overwrite) as writer:
        pairs = zip(dataset.records, sources, strict=True)
        jobs = [(record, x, writer.assign_name(record["name"], x)) for record, x in pairs]
        for record, source, name in create_progress_bar(len(jobs), jobs):
            png_name = name._replace(name=f"{name.stem}.png")
            if writer.is_finished(name) or writer.is_finished(png_name):
                writer.summary.earlier_count += 1
                continue
            with writer.summary.record_failure(name.name):
                label = dataset.read_label(record)
                # A reader may resize its images, and a label may ignore its image's rotation.
                if read_image_size(source.path) == label.segment_map.shape:
                    writer.add_image(name, label, source)
                else:
                    writer.add_image(png_name, label, source, dataset.read(record)[0], name)
    return writer.summary
