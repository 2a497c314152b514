"""A config node that names a class: checked against the constructor's signature, then built."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import hydra.utils
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from ebmlab.errors import InputError


@dataclass(frozen=True)
class Part:
    key: str
    target: Callable[..., Any]
    path: str | None  # the `_target_`, unless the class was given
    arguments: dict[str, Any]  # typed values, and other parts

    @classmethod
    def of(cls, node: Any, key: str, target: Callable[..., Any] | None = None) -> "Part":
        if not isinstance(node, Mapping) or not (target or "_target_" in node):
            raise InputError(f"{key} must be a mapping{'' if target else ' with a _target_'}, not {node!r}")
        values = dict(node)
        path = None if target else str(values.pop("_target_"))
        target = target or locate(str(path), key)
        parameters = _parameters(target)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name, value in values.items():
            if name not in parameters and not takes_any:
                raise InputError(
                    f"unknown key {key}.{name}. {key} takes: {', '.join(parameters) or 'nothing'}"
                )
            annotation = parameters[name].annotation if name in parameters else Any
            values[name] = _typed(value, annotation, f"{key}.{name}")
        return cls(key, target, path, values)

    def build(self, **sizes: Any) -> Any:
        """Construct it. `sizes` go to the parameters that it has and that the config leaves open."""
        values = {name: v.build(**sizes) if isinstance(v, Part) else v for name, v in self.arguments.items()}
        parameters = _parameters(self.target)
        values |= {
            name: size for name, size in sizes.items() if name in parameters and values.get(name) is None
        }
        try:
            return self.target(**values)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.key}: {error}") from error

    def config(self) -> dict[str, Any]:
        """The node again, with typed values."""
        values = {n: v.config() if isinstance(v, Part) else v for n, v in self.arguments.items()}
        return ({"_target_": self.path} if self.path else {}) | to_jsonable_python(values)

    @property
    def provenance(self) -> tuple[str, ...]:
        """The arguments that the class declares not to affect results."""
        return tuple(getattr(self.target, "provenance", ()))

    def changed_arguments(self) -> dict[str, Any]:
        """The arguments that affect results and differ from the constructor's defaults."""
        defaults = {name: parameter.default for name, parameter in _parameters(self.target).items()}
        return {
            name: value
            for name, value in self.arguments.items()
            if name not in self.provenance and (name not in defaults or value != defaults[name])
        }


def locate(path: str, key: str) -> Callable[..., Any]:
    try:
        # Not get_object, which also logs the error.
        target = hydra.utils._locate(path)
    except (ImportError, ValueError) as error:
        raise InputError(f"{key}._target_: cannot import {path}: {error.__cause__ or error}") from None
    if not callable(target):
        raise InputError(f"{key}._target_: {path} is not a class or a function")
    return target


@cache
def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target, eval_str=True).parameters
    except NameError:  # annotations that only a type checker can resolve
        return inspect.signature(target).parameters


def _typed(value: Any, annotation: Any, key: str) -> Any:
    if isinstance(value, Mapping) and "_target_" in value:
        return Part.of(value, key)
    if not _finite(value):
        raise InputError(f"{key} must be finite, not {value}")
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        # Strict JSON is what YAML needs: a list may be a tuple and 1 a float, but "1" is no number.
        return TypeAdapter(annotation).validate_json(json.dumps(value), strict=True)
    except PydanticUserError:  # a type that no config can spell
        return value
    except ValidationError as error:
        wanted = " or ".join(e["msg"].removeprefix("Input should be ") for e in error.errors())
        raise InputError(f"{key} must be {wanted}, not {value!r}") from None


def _finite(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)
