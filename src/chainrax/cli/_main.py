"""The command line's grammar. Only `info` and the workers import JAX."""

import argparse
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chainrax
from chainrax.cli import _config
from chainrax.cli._errors import UsageError

_STATUSES = (
    "exit status: 0 all pass, 1 a rule fails, 2 bad usage or nothing to check, "
    "3 no failure but something inconclusive or unchecked"
)


def _parser(config: dict[str, Any]) -> argparse.ArgumentParser:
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
        "--reference",
        metavar="[MODULE:]FUNCTION",
        help="hold the rule to the derivative of this plain function; by default it "
        "is looked up in the target's module",
    )
    audit = commands.add_parser(
        "audit",
        help="run a program, and check its rules and gradients at their real inputs",
        usage="%(prog)s [options] (SCRIPT.py | -m MODULE) [ARGS ...]",
        epilog=_STATUSES,
    )
    audit.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT.py [ARGS ...]",
        help="the program; all that follows it is its own",
    )
    audit.add_argument(
        "-m",
        dest="module",
        nargs=argparse.REMAINDER,
        help="run a module, as in -m pytest tests/",
    )
    audit.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out a rule, a module or a package; * stands for anything",
    )
    audit.add_argument(
        "--reference",
        action="append",
        default=[],
        metavar="NAME=MODULE:FUNCTION",
        help="hold a rule to the derivative of that function, and not to its own",
    )
    audit.add_argument(
        "--save",
        type=Path,
        metavar="FOLDER",
        help="write the inputs of each failure to an .npz file, for check --arg",
    )
    shared = {key: x for key, x in config.items() if key not in ("ignore", "reference")}
    for command in (check, audit):
        _add_shared_options(command)
        command.set_defaults(config=config, **shared)
    return parser


def _add_shared_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-k", default="", metavar="TEXT", help="only rules with this in their name"
    )
    command.add_argument(
        "--seed", type=int, default=0, help="for inputs and directions"
    )
    command.add_argument(
        "--order",
        type=int,
        choices=(1, 2),
        default=1,
        help="2 also checks the rule's derivative",
    )
    command.add_argument(
        "--special",
        action="store_true",
        help="also check at 0, 1 and -1, and at identity and singular matrices",
    )
    command.add_argument(
        "--rtol", type=float, help="the relative error that a rule may have"
    )
    command.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="fail a rule whose check takes longer (default 300; 0 for no limit)",
    )
    command.add_argument("--json", action="store_true", help="print JSON, not a table")
    command.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("chainrax-check.png"),
        metavar="FILE",
        help="draw the error against the step size",
    )


def _joined_negatives(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--arg -1e-3` for an option."""
    joined: list[str] = []
    for word in words:
        if (
            joined[-1:] == ["--arg"]
            and words[0] == "check"
            and re.match(r"-[\d.]", word)
        ):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _info() -> int:
    import jax

    from chainrax.interp import backend_info
    from chainrax.interp._backends.cuda import launcher

    print(
        f"chainrax {chainrax.__version__}, JAX {jax.__version__}, "
        f"Python {platform.python_version()}"
    )
    print(f"devices: {', '.join(map(str, jax.devices()))}")
    print(f"sampler back end on CPUs: {backend_info().name} ({backend_info().reason})")
    print("sampler back end on GPUs: xla (the CUDA kernels have never run on a card)")
    print(f'backend="native" on GPUs {launcher.status()}')
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        config = _config.read() if words[:1] in (["check"], ["audit"]) else {}
        options = _parser(config).parse_args(_joined_negatives(words))
        if options.command == "info":
            return _info()
        from chainrax.cli._command import run

        options.words = words
        return run(options)
    except UsageError as error:
        from chainrax.cli._output import plain

        print(f"chainrax: error: {plain(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
