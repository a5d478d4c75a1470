from typing import Any

from graphher_cli.demos.layout import unpack_infos


def step_values(column: Any, length: int, key: str) -> list[Any]:
    return [info[key] for info in unpack_infos({key: column}, length)]
