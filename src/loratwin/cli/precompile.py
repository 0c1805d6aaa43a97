"""`python -m loratwin.cli.precompile` compiles every kernel, so that no command has to."""

from loratwin.core.twin import compile_now


def precompile() -> None:
    """A kernel outside the core needs a call here, with the types that the commands give it."""
    compile_now(with_mechanisms=True)


if __name__ == "__main__":
    precompile()
