"""Arguments that several commands use."""

import argparse


def add_overrides(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY VALUE", help=help_text
    )


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config-file", required=True, metavar="FILE")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="config overrides")


def add_count(parser: argparse.ArgumentParser, option: str, default: int, help_text: str) -> None:
    help_text += f"; default: {default}"
    parser.add_argument(option, type=_parse_count, default=default, metavar="N", help=help_text)


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
