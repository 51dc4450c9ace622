"""The command line's grammar. JAX is imported only once a command needs it."""

import argparse
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import chainrax
from chainrax.cli._errors import UsageError

_STATUSES = (
    "exit status: 0 all pass, 1 a rule fails, 2 bad usage or nothing to check, "
    "3 no failure but something inconclusive or unchecked"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="chainrax",
        description="Check differentiation rules for JAX.",
    )
    parser.add_argument(
        "--version", action="version", version=f"chainrax {chainrax.__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "info", help="show versions, devices and the sampler's back end"
    )
    check = commands.add_parser(
        "check", help="check rules against finite differences", epilog=_STATUSES
    )
    check.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="a file, folder, module or package, or MODULE:FUNCTION; by default "
        "chainrax's own rules",
    )
    check.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="INPUT",
        help="one argument, in place of the examples: f32[3,4], f64[5]:0..1, i32[2], "
        "key, a Python literal, FILE.npy, FILE.npz or FILE.npz:NAME",
    )
    check.add_argument(
        "-k", default="", metavar="TEXT", help="only rules with this in their name"
    )
    check.add_argument("--seed", type=int, default=0, help="for inputs and directions")
    check.add_argument(
        "--order",
        type=int,
        choices=(1, 2),
        default=1,
        help="2 also checks the rule's derivative",
    )
    check.add_argument("--json", action="store_true", help="print JSON, not a table")
    check.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("chainrax-check.png"),
        metavar="FILE",
        help="draw the error against the step size",
    )
    return parser


def _info() -> int:
    import jax

    from chainrax.interp import backend_info

    print(
        f"chainrax {chainrax.__version__}, JAX {jax.__version__}, "
        f"Python {platform.python_version()}"
    )
    print(f"devices: {', '.join(map(str, jax.devices()))}")
    print(f"sampler back end on CPUs: {backend_info().name} ({backend_info().reason})")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(argv)
    if options.command == "info":
        return _info()
    from chainrax.cli._check import run
    from chainrax.cli._output import plain

    try:
        return run(options)
    except UsageError as error:
        print(f"chainrax: error: {plain(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
