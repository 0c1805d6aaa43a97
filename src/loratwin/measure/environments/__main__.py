"""`python -m loratwin.measure.environments NAME...` builds each one and prints its folder."""

import argparse
import signal
import sys

from loratwin.errors import InputError
from loratwin.measure.environments import RECIPES, ensure_environment


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loratwin.measure.environments",
        description="Build vLLM environments, unless they are cached, and print their folders.",
    )
    parser.add_argument(
        "names", nargs="+", choices=RECIPES, metavar="NAME", help=", ".join(RECIPES)
    )
    names = parser.parse_args().names
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job cleans up too
    try:
        for name in names:
            print(ensure_environment(name), flush=True)
    except InputError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
