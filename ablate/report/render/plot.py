"""A finished plot. It is apart from the drawing, so that the page needs no matplotlib."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    png: bytes
    svg: bytes
