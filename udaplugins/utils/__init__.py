"""Errors, files, signals and seeding. Importing this package imports neither PyTorch nor NumPy."""

from udaplugins.utils.allocator import configure_allocator, pause_garbage_collection
from udaplugins.utils.console import ConsoleHandler, show_warnings, write_line
from udaplugins.utils.errors import (
    Detectron2ImportError,
    DivergenceError,
    InputError,
    ReportedError,
    RetryableError,
    check_choice,
    format_truncated_list,
    is_disk_full_error,
    is_out_of_memory_error,
    suggest_name,
    translate_detectron2_import_errors,
    translate_memory_errors,
)
from udaplugins.utils.extras import import_transformers
from udaplugins.utils.files import (
    JOURNAL_NAME,
    compute_file_digest,
    get_cached_path,
    get_datasets_root,
    read_journal,
    remove_temporary_files,
    write_atomically,
    write_json,
    write_text,
)
from udaplugins.utils.limits import (
    MAX_CLASSES,
    MAX_PNG_SIDE,
    MAX_SAMPLES,
    MAX_SCANNED_RECORDS,
    MAX_SEGMENTS,
    MAX_UINT16,
    ImageMemoryError,
    check_class_limit,
    check_pixel_limit,
    check_segment_limit,
)
from udaplugins.utils.seeding import create_rng, resolve_seed
from udaplugins.utils.signals import (
    SignalExit,
    StopRequest,
    handle_stop_signals,
    init_worker_signal_handlers,
    raise_signal_exit,
    register_new_workers,
    start_resource_tracker,
)
from udaplugins.utils.text import create_progress_bar, escape_cell
