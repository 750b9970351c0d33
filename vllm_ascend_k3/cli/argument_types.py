"""Types of arguments that several subcommands take."""

import argparse


def count(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1; got {value!r}")
    return int(value)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"expected more than 0 and up to 86400; got {text!r}")
    return float(text)
