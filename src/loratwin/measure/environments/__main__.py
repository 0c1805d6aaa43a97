"""`python -m loratwin.measure.environments NAME...` builds each one and prints its folder."""

import argparse
import signal
import sys

from loratwin.core.errors import InputError
from loratwin.measure.environments import RECIPES, cpu_server_unavailable, ensure_environment
from loratwin.measure.environments.recipes import find_recipe


def _for_tests() -> list[str]:
    kinds = ["scheduler"] if sys.platform == "linux" else []
    if cpu_server_unavailable() is None:
        kinds.append("cpu server")
    return [name for name, recipe in RECIPES.items() if recipe.kind in kinds]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loratwin.measure.environments",
        description="Build vLLM environments, unless they are cached, and print their folders.",
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RECIPES))
    parser.add_argument(
        "--for-tests", action="store_true", help="those of `make test-vllm` that can run here"
    )
    options = parser.parse_args()
    if not (options.names or options.for_tests):
        parser.error(f"name an environment: {', '.join(RECIPES)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job cleans up too
    try:
        names = [find_recipe(name).name for name in options.names]  # before any long build
        for name in names + (_for_tests() if options.for_tests else []):
            print(ensure_environment(name), flush=True)
    except InputError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
