"""The library's conditions for one triangle, for the products that it doesn't get to see."""

from typing import Any


def check_triangle(triangle: str, a: Any, b: Any, bias: Any, activation: str | None) -> None:
    if triangle not in ("upper", "lower"):
        raise ValueError(f"unknown triangle {triangle!r}: use upper or lower")
    if bias is not None or activation is not None:
        raise ValueError("one triangle can't have a bias or an activation: leave it out")
    if min(a.ndim, b.ndim) < 2 or a.shape[-2] != b.shape[-1]:
        raise ValueError("only square matrices have a triangle")
