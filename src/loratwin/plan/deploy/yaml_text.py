"""YAML in which users' text reads back as the same text, in any parser."""

import yaml

from loratwin.plan.deploy.script import comments


class Quoted(str):
    """Parsers disagree on whether a bare `1e3` or `y` is text."""


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if isinstance(text, Quoted) else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(Quoted, _Dumper.represent_text)
_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_text(heading: list[str], *documents: dict) -> str:
    body = yaml.dump_all(
        documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30
    )
    return "\n".join([*comments(heading), body])
