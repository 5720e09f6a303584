"""The commands: `jaxconv check` and `jaxconv bench`."""

import argparse
import sys
from collections.abc import Sequence

from jaxconv._tools import check
from jaxconv._tools.bench import command as bench
from jaxconv._tools.environment import version_of
from jaxconv._tuning.isolation import StepError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jaxconv", description="Convolution kernels for JAX.")
    version = f"jaxconv {version_of('jaxconv') or '(not installed)'}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"check": check, "bench": bench}
    for name, module in modules.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)
    try:
        return modules[options.command].run(options)
    except (OSError, ValueError, StepError) as error:
        print(f"jaxconv {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
