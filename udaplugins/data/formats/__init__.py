"""Label formats. Importing this package puts them in `LABEL_FORMAT_REGISTRY`."""

from udaplugins.data.formats.coco import coco_instances, coco_panoptic
from udaplugins.data.formats.masks import kitti, pascal_voc, semantic_masks
from udaplugins.data.formats.vector import cvat, labelme, yolo
