"""The progress bar, TensorBoard and the report."""

import base64
import io
import re
import shutil
import sys
from html.parser import HTMLParser
from typing import override

import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import TINY_RESNET_OVERRIDES, build_tiny_config, read_metrics, rewrite_json
from udaplugins import Predictor
from udaplugins.engine import train


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text())

    @override
    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    @override
    def handle_data(self, data):
        self.texts.append(data)


def test_report_is_self_contained_and_has_scores(finished_run):
    page, scores = Page(finished_run / "report.html"), read_metrics(finished_run)[-1]
    assert len(page.links) == 4 + 2 and all(link.startswith("data:image/") for link in page.links)
    expected = {f"{scores['sem_seg/mIoU']:.1f}", "loss_sem_seg_target", "Confusion matrix", "torch"}
    assert expected <= set(page.texts)
    assert any("MAX_ITER: 4" in text for text in page.texts)


def test_report_escapes_class_names_matched_in_any_case(scene_data, tmp_path):
    data = {key: shutil.copytree(path, tmp_path / path.name) for key, path in scene_data.items()}
    name = "<script>{{ 1 + 1 }}</script>"
    rewrite_json(data["DATASETS.TRAIN"], lambda c: c["categories"][4].update(name=name.upper()))
    rewrite_json(data["DATASETS.TEST"], lambda c: c["categories"][4].update(name=name))
    results = train(build_tiny_config({**data, "OUTPUT_DIR": tmp_path / "out"}))
    assert f"IoU-{name}" in results["sem_seg"]
    page = Page(tmp_path / "out/report.html")
    assert name in page.texts and "script" not in page.tags


def test_tensorboard_gets_losses_confidence_and_panels(finished_run):
    events = EventAccumulator(str(finished_run)).Reload()
    assert {"loss_mask", "pseudo_labels/confident_share"} <= set(events.Tags()["scalars"])
    assert events.Tags()["images"] == ["panels"]
    # The source, target and mixed images, each with and without labels, plus borders
    assert [(i.step, i.width) for i in events.Images("panels")] == [(1, 6 * 98), (3, 6 * 98)]


def test_terminal_shows_progress_bar_and_log_has_losses(scene_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    train(build_tiny_config({**scene_data, "DATASETS.TEST": [], "OUTPUT_DIR": tmp_path}))
    printed, log = capsys.readouterr().out, (tmp_path / "log.txt").read_text()
    assert "2/2 [" in printed and "total_loss" not in printed
    assert "total_loss" in log and "2/2 [" not in log
    assert (tmp_path / "report.html").is_file()


def test_report_shows_effect_of_adaptation_without_test_set(scene_data, tmp_path):
    settings = {"DATASETS.TEST": [], "OUTPUT_DIR": tmp_path, "SOLVER.MAX_ITER": 4}
    settings |= {"UDA.SOURCE_ONLY_SHARE": 0.5, "UDA.SIGNS.PERIOD": 4, "SOLVER.CHECKPOINT_PERIOD": 2}
    train(build_tiny_config(scene_data | TINY_RESNET_OVERRIDES | settings))
    files = "before_adaptation.pth", "model_0000001.pth"
    torch.testing.assert_close(*(torch.load(tmp_path / x)["model"] for x in files), atol=0, rtol=0)

    summary, _, rest = (tmp_path / "report.html").read_text().partition("<h2>Target images")
    assert "4 steps on the labels of TRAIN, and on the unlabeled images of TARGET from" in summary
    assert re.search(r"confidence [\d.]+% \([\d.]+% before adaptation\)", summary)
    predictor = Predictor(tmp_path / "model_final.pth")
    labels = predictor.label(scene_data["DATASETS.TARGET"].glob("images/*"))
    predicted = {segment.class_id for label in labels for segment in label.segments}
    names = [name for i, name in enumerate(predictor.classes.names) if i not in predicted]
    assert f"Never predicted on 5 target images: {', '.join(names)}." in summary
    encoded = re.findall(r"data:image/jpeg;base64,([^\"]*)", rest)
    assert [Image.open(io.BytesIO(base64.b64decode(x))).width for x in encoded] == [3 * 258] * 4
    assert 'rgb(0 0 142)"></span>car' in rest and 'class="adaptation" d="M219.3 ' in rest
