"""Train a model and score it, or only score it."""

import argparse
from functools import partial

from udaplugins.cli.arguments import add_config, add_count
from udaplugins.cli.exits import handle_cli_errors
from udaplugins.utils import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--resume", action="store_true", help="continue the run in OUTPUT_DIR")
    eval_help = "score MODEL.WEIGHTS, or the last checkpoint"
    parser.add_argument("--eval-only", action="store_true", help=eval_help)
    add_count(parser, "--num-gpus", 1, "processes per machine, one per GPU or all on the CPU")
    add_count(parser, "--num-machines", 1, "machines that run this command")
    parser.add_argument("--machine-rank", type=int, default=0, metavar="N", help="counted from 0")
    parser.add_argument("--dist-url", metavar="URL", help="tcp://HOST:PORT of machine 0")


def run_command(args: argparse.Namespace) -> None:
    if not 0 <= args.machine_rank < args.num_machines:
        raise InputError(f"--machine-rank must be 0 to {args.num_machines - 1}.")
    if args.num_machines > 1 and not args.dist_url:
        raise InputError("--num-machines needs --dist-url tcp://HOST:PORT, of machine 0.")
    main = partial(_run_in_process, args.config_file, args.overrides, args.eval_only, args.resume)
    if args.num_gpus * args.num_machines == 1:
        return main()

    from udaplugins.config import check_batch_divisibility, to_settings
    from udaplugins.engine import check_device_count, is_launched, launch_processes, load_run_config

    if is_launched():
        raise InputError("torchrun starts the processes. Leave out --num-gpus and --num-machines.")
    cfg = load_run_config(args.config_file, args.overrides, eval_only=args.eval_only)
    check_device_count(cfg, args.num_gpus)
    if not args.eval_only:
        check_batch_divisibility(to_settings(cfg), args.num_gpus * args.num_machines)
    launch_processes(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def _run_in_process(config_file: str, overrides: list[str], eval_only: bool, resume: bool) -> None:
    with handle_cli_errors():
        from udaplugins import engine

        cfg = engine.load_run_config(config_file, overrides, eval_only=eval_only)
        if eval_only:
            has_explicit_weights = "MODEL.WEIGHTS" in overrides[::2]
            engine.evaluate(cfg, resume=resume, has_explicit_weights=has_explicit_weights)
        else:
            engine.train(cfg, resume=resume)
