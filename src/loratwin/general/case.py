from loratwin.paper.general.case import Case

__all__ = ["Case"]
