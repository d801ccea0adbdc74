"""Reading an old script's flags, such as `--n_steps 192 --seed 925`, as parameters."""

import re
from collections.abc import Sequence
from typing import Any

from labkit.errors import InputError

_FLAG = re.compile(r"--([A-Za-z_][\w-]*)(?:=(.*))?", re.DOTALL)
_PARAMETERS = {"seed": "seeds", "seeds": "seeds", "run_name": "name"}


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """`--name value`, `--name=value`, `--name a b` for a list, `--name` for true and `--no-name`
    for false. Hyphens in a name count as underscores."""
    given: dict[str, list[str]] = {}
    values = None
    for word in words:
        if flag := _FLAG.fullmatch(word):
            name = flag[1].replace("-", "_")
            if name in given:
                raise InputError(f"--{flag[1]}: it is repeated.")
            values = given[name] = [] if flag[2] is None else [flag[2]]
        elif values is None or re.fullmatch(r"-[A-Za-z].*", word):
            raise InputError(f"After --, expected --NAME VALUE, but got '{word}'.")
        else:
            values.append(word)
    parameters: dict[str, Any] = {"settings": {}}
    for name, values in given.items():
        if name in _PARAMETERS and not values:
            raise InputError(f"--{name}: it needs a value.")
        if name in _PARAMETERS:
            parameters[_PARAMETERS[name]] = (" " if name == "run_name" else ",").join(values)
        elif values:
            parameters["settings"][name] = ",".join(values)
        else:
            parameters["settings"][name.removeprefix("no_")] = not name.startswith("no_")
    return parameters
