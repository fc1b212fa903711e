"""Finding, reading and writing image files."""

from udaplugins.data.images.discovery import (
    DERIVED,
    IMAGE_SUFFIXES,
    UNREADABLE,
    VIDEO_SUFFIXES,
    VIDEOS,
    create_unreadable_error,
    describe_skipped,
    find_photos,
    list_images,
)
from udaplugins.data.images.reading import (
    open_with_pillow,
    read_id_map,
    read_image,
    read_image_size,
    read_pixels,
    read_png,
    select_channels,
)
from udaplugins.data.images.value_range import (
    check_dynamic_range,
    is_nearly_black,
    measure_peak,
    to_8_bits,
)
from udaplugins.data.images.writing import write_image
