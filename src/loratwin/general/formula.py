from loratwin.paper.general.formula import Formula

__all__ = ["Formula"]
