"""Training, evaluating and checking runs."""

from udaplugins.engine.check import (
    build_class_rows,
    draw_contact_sheet,
    validate_datasets,
    validate_run_setup,
)
from udaplugins.engine.configuration import add_uda_config, fit_to_data, load_config
from udaplugins.engine.launch import check_device_count, is_launched, launch_processes
from udaplugins.engine.optimizer import build_lr_scheduler, build_optimizer
from udaplugins.engine.output_directory import has_run
from udaplugins.engine.output_files import write_output
from udaplugins.engine.run import evaluate, train
from udaplugins.engine.run_log import describe_environment
from udaplugins.engine.run_selection import load_run_config
from udaplugins.engine.scoring_inputs import count_matches, is_model_file
from udaplugins.engine.study import run_study
