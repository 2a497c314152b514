"""Config nodes with a `_target_`: checked against its type hints, then built with Hydra's `instantiate`."""

import inspect
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, TypeGuard

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from ebmlab.errors import InputError

Node = dict[str, Any]  # a `_target_` and its arguments, as plain values
HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")

logging.getLogger("hydra.utils").disabled = True  # it logs each error that it also raises


def is_node(value: object) -> TypeGuard[Node]:
    return isinstance(value, Mapping) and "_target_" in value


def nodes_in(value: object) -> Iterator[Node]:
    """Every node at or below `value`."""
    if is_node(value):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes_in(item)


def target(node: object, key: str) -> Callable[..., Any]:
    """The class or function that the node at `key` names."""
    if not is_node(node):
        raise InputError(f"{key} must be a mapping with a _target_, not {node!r}")
    try:
        found = get_object(str(node["_target_"]))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise InputError(f"{key}._target_: cannot import {node['_target_']}: {cause}") from None
    if not callable(found):
        raise InputError(f"{key}._target_: {node['_target_']} is not a class or a function")
    return found


@cache
def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function, eval_str=True).parameters
    except NameError:  # annotations that only a type checker can resolve
        return inspect.signature(function).parameters


def typed_arguments(node: Node, key: str) -> dict[str, Any]:
    """The node's arguments as its target's type hints want them, such as a tuple or a Path."""
    function = target(node, key)
    known = parameters(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    arguments = {name: value for name, value in node.items() if name not in HYDRA_KEYS}
    for name, value in arguments.items():
        if name not in known and not takes_any:
            raise InputError(f"unknown key {key}.{name}. {key} takes: {', '.join(known) or 'nothing'}")
        if not _finite(value):
            raise InputError(f"{key}.{name} must be finite, not {value}")
        default = known[name].default if name in known else value
        left_open = value is default or (value is None and default is inspect.Parameter.empty)
        if not (left_open or any(nodes_in(value))) and (adapter := _adapter(function, name)):
            try:
                # Strict JSON is what YAML needs: a list may be a tuple and 1 a float, but "1" is no number.
                arguments[name] = adapter.validate_json(json.dumps(value), strict=True)
            except ValidationError as error:
                wanted = " or ".join(e["msg"].removeprefix("Input should be ") for e in error.errors())
                advice = ": put it in quotes" * ("string" in wanted and isinstance(value, int | float))
                raise InputError(f"{key}.{name} must be {wanted}, not {value!r}{advice}") from None
    return arguments


def checked(node: Node, key: str) -> Node:
    """The node with each value in the one spelling of its type, so that 1 and 1.0 are the same setting."""
    return node | {
        name: checked(value, f"{key}.{name}") if is_node(value) else to_jsonable_python(value)
        for name, value in typed_arguments(node, key).items()
    }


def build(node: Node, key: str, **offered: object) -> Any:
    """Construct it. What is `offered` goes to the parameters that it has and that the node leaves open."""
    arguments = {
        name: build(value, f"{key}.{name}", **offered) if is_node(value) else value
        for name, value in typed_arguments(node, key).items()
        if is_node(value) or not any(nodes_in(value))
    }
    known = parameters(target(node, key))
    arguments |= {name: value for name, value in offered.items() if name in known and node.get(name) is None}
    try:
        # The typed arguments go round OmegaConf, which would turn a tuple back into a list.
        rest = {name: value for name, value in node.items() if name not in arguments}
        make = partial(instantiate(rest, _partial_=True, _convert_="all"), **arguments)
        return make if node.get("_partial_") else make()
    except (TypeError, ValueError, InstantiationException) as error:
        raise InputError(f"{key}: {error}") from error


@cache
def _adapter(function: Callable[..., Any], name: str) -> TypeAdapter[Any] | None:
    hint = parameters(function)[name].annotation
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(Any if hint is inspect.Parameter.empty else hint)
        adapter.validate_json("null")  # an unresolved name shows only on use
    except ValidationError:
        pass
    except PydanticUserError:  # a type that no config can spell
        return None
    return adapter


def _finite(value: object) -> bool:
    if isinstance(value, list | dict):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
