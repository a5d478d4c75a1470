"""The kinds of field in an observation, and how each moves when the world is turned or reflected."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Kind = Literal["point", "vector", "axial", "rotation", "joint", "scalar"]
RotationForm = Literal["yaw", "euler", "quaternion", "matrix", "cos_sin"]
ROTATION_SIZES: dict[RotationForm, int] = {"yaw": 1, "euler": 3, "quaternion": 4, "matrix": 9, "cos_sin": 2}


class Field(NamedTuple):
    """Columns that move together.

    All but joints and scalars have an entry for each of three axes, or None. The third axis of a flat world stands
    upright on it. A rotation's entries are its angles about those axes, since `scene_columns` converts other forms.
    """

    name: str
    kind: Kind
    columns: Sequence[int | None]


class Movement(NamedTuple):
    """What a symmetry of the plane does to some columns."""

    places: list[int]  # A mirror reflects them about its centre, and a shift along its axis moves them.
    negated: list[int]  # They change sign in the mirror.
    pairs: list[list[int]]  # A turn rotates these (x, y).
    angles: list[int]  # A turn adds its angle to these.


def movement(fields: Sequence[Field], plane: Sequence[int], axis: int) -> Movement:
    """How the fields move under a turn in `plane`, and under a reflection that reverses `axis`.

    Scalars stay as they are. Joints move in ways that only the arm's geometry could tell, so symmetries hide them.
    """
    moved = Movement([], [], [], [])
    for _, kind, columns in fields:
        if kind in ("joint", "scalar"):
            continue
        along, others = [columns[axis]], [*columns[:axis], *columns[axis + 1 :]]
        # A reflection reverses every rotation but the one about the reflected axis.
        mirrored = present(others if kind in ("axial", "rotation") else along)
        (moved.places if kind == "point" else moved.negated).extend(mirrored)
        if kind == "rotation":
            moved.angles.extend(present([columns[3 - sum(plane)]]))
        elif kind != "point" and len(pair := present([columns[i] for i in plane])) == 2:
            moved.pairs.append(pair)
    return moved


def present(vector: Sequence[int | None] | None) -> list[int]:
    """The columns that a vector has."""
    return [column for column in vector or () if column is not None]
