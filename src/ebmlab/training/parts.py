"""Check a config node against the type hints of its `_target_`, and build it with Hydra."""

import copy
import inspect
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeGuard

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from ebmlab.errors import InputError
from ebmlab.training.tracebacks import place_in_users_code

Node = dict[str, Any]  # a `_target_` and its arguments, as plain values
HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")

logging.getLogger("hydra.utils").disabled = True  # It logs each error that it also raises.


class SequenceArgument(list[Any]):
    """Pass a YAML list to a parameter that does not say whether it wants a list or a tuple.

    Like the lists that Hydra passes, it can be joined to either and compared with either.
    """

    def __add__(self, other: Any) -> Any:
        return type(other)([*self, *other]) if isinstance(other, list | tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return type(other)([*other, *self]) if isinstance(other, list | tuple) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return list, (list(self),)  # A checkpoint then needs nothing from ebmlab.

    def __deepcopy__(self, memo: dict[int, object]) -> "SequenceArgument":
        return SequenceArgument(copy.deepcopy(list(self), memo))


def is_subclass(kind: object, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def is_node(value: object) -> TypeGuard[Node]:
    return isinstance(value, Mapping) and "_target_" in value


def nodes_in(value: object) -> Iterator[Node]:
    """Yield every node at or below `value`."""
    if is_node(value):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes_in(item)


def target(node: object, key: str) -> Callable[..., Any]:
    """Import the class or function that the node at `key` names."""
    if not is_node(node):
        raise InputError(f"{key} must be a mapping with a _target_, not {node!r}")
    try:
        found = get_object(str(node["_target_"]))
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise InputError(
            f"{key}._target_: cannot import {node['_target_']}: {cause}{place_in_users_code(error)}"
        ) from None
    if not callable(found):
        raise InputError(f"{key}._target_: {node['_target_']} is not a class or a function")
    return found


@cache
def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function, eval_str=True).parameters
    except NameError:  # Only a type checker can resolve its annotations.
        return inspect.signature(function).parameters


def typed_arguments(node: Node, key: str) -> dict[str, Any]:
    """Check the node's arguments, and convert them to the types that its target's hints ask for."""
    function = target(node, key)
    known = parameters(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    arguments = {name: value for name, value in node.items() if name not in HYDRA_KEYS}
    for name, value in arguments.items():
        if name not in known and not takes_any:
            raise InputError(f"unknown key {key}.{name}. {key} takes: {', '.join(known) or 'nothing'}")
        if not _is_finite(value):
            raise InputError(f"{key}.{name} must be finite, not {value}")
        if name in known and not any(nodes_in(value)):
            arguments[name] = _converted(function, known[name], value, f"{key}.{name}")
    return arguments


def _converted(function: Callable[..., Any], parameter: inspect.Parameter, value: Any, key: str) -> Any:
    if value is parameter.default or (value is None and parameter.default is parameter.empty):
        return value
    adapter = _adapter(function, parameter.name)
    if adapter is None:
        if isinstance(value, list) and not isinstance(parameter.default, list):
            return tuple(value) if isinstance(parameter.default, tuple) else SequenceArgument(value)
        return value
    try:
        return _validated(adapter, value)
    except ValidationError as error:
        wanted = " or ".join(problem["msg"].removeprefix("Input should be ") for problem in error.errors())
        message = f"{key} must be {wanted}, not {value!r}"
        if "string" in wanted and isinstance(value, int | float):
            message += ": put it in quotes"
        raise InputError(message) from None


def _validated(adapter: TypeAdapter[Any], value: object) -> Any:
    # Strict JSON is what YAML needs: a list may be a tuple and 1 a float, but "1" is not a number.
    return adapter.validate_json(json.dumps(value), strict=True)


def checked(node: Node, key: str) -> Node:
    """Return the node with each value in one spelling of its type, so that 1 and 1.0 are one setting."""
    return node | {
        name: checked(value, f"{key}.{name}") if is_node(value) else to_jsonable_python(value)
        for name, value in typed_arguments(node, key).items()
    }


def build(node: Node, key: str, **offered: object) -> Any:
    """Instantiate the node. What is `offered` goes to the target's parameters that the node leaves open."""
    arguments = {
        name: build(value, f"{key}.{name}", **offered) if is_node(value) else value
        for name, value in typed_arguments(node, key).items()
        if is_node(value) or not any(nodes_in(value))
    }
    known = parameters(target(node, key))
    arguments |= {name: value for name, value in offered.items() if name in known and node.get(name) is None}
    try:
        # The typed arguments bypass OmegaConf, which would turn a tuple back into a list.
        rest = {name: value for name, value in node.items() if name not in arguments}
        make = partial(instantiate(rest, _partial_=True, _convert_="all"), **arguments)
        return make if node.get("_partial_") else make()
    except (TypeError, ValueError, InstantiationException) as error:
        raise InputError(f"{key}: {error}{place_in_users_code(error)}") from error


@cache
def _adapter(function: Callable[..., Any], name: str) -> TypeAdapter[Any] | None:
    """Return what checks a parameter's values, or None if its hint is missing or of no use."""
    parameter = parameters(function)[name]
    if parameter.annotation is parameter.empty:
        return None
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(parameter.annotation)
        with suppress(ValidationError):
            _validated(adapter, None)  # A name that cannot be resolved shows only on use.
        if isinstance(parameter.default, int | float | str):
            _validated(adapter, parameter.default)
    except PydanticUserError:  # No config can spell this type.
        return None
    except ValidationError:  # The hint contradicts its own default, as in `lr: int = 1e-3`.
        return None
    return adapter


def _is_finite(value: object) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
