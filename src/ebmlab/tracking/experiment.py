"""Provide what a user's module gets as `self.logger.experiment` and as `wandb.run`.

It has the interface of a `wandb.Run`, and passes each call to the wandb thread. Without that thread, or once
wandb has failed, it accepts the same calls and logs nothing.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from numbers import Real
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from ebmlab.tracking.media import as_uint8_image, wandb_images, wandb_object
from ebmlab.tracking.thread import RunFunction, WandbThread

# The attributes of a run that wandb also offers as attributes of its module, such as `wandb.log`.
_MODULE_LEVEL_NAMES = (
    *("log", "config", "summary", "define_metric", "watch", "unwatch", "save", "alert"),
    *("log_artifact", "use_artifact", "log_model"),
)
_HOOK_NAMES = "_wandb_hook_names"  # the attribute that `wandb.watch` adds to a model


class _Ignored:
    """Stand for any method or result of a run that logs nothing."""

    def __call__(self, *_: object, **__: object) -> Self:
        return self

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        return False


_IGNORED = _Ignored()


class _MirroredDict(dict[str, Any]):
    """Hold a run's `summary` or `config`. Writes also go to wandb, and reads work even if wandb does not."""

    def __init__(self, on_update: Callable[[dict[str, Any]], None], values: Mapping[str, Any]) -> None:
        super().__init__(values)
        vars(self)["_on_update"] = on_update

    def update(self, values: Any = (), allow_val_change: object = None) -> None:  # type: ignore[override]
        """Add the entries of a mapping, or the attributes of an object such as an `argparse.Namespace`."""
        is_namespace = hasattr(values, "__dict__") and not isinstance(values, Mapping)
        entries = dict(vars(values) if is_namespace else values)
        super().update(entries)
        self._on_update(entries)

    def setdefaults(self, values: Mapping[str, Any]) -> None:
        self.update({key: value for key, value in values.items() if key not in self})

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __setattr__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return dict, (dict(self),)  # A copy, such as one in a checkpoint, has no link to wandb.


class RunProxy:
    """Act as a `wandb.Run`, and translate the common calls of TensorBoard's `SummaryWriter`.

    A user's call waits for wandb to take its arguments, so they may be changed or deleted afterwards.
    """

    def __init__(
        self, thread: WandbThread | None = None, name: str = "", config: Mapping[str, Any] | None = None
    ) -> None:
        self._thread = thread
        self._watched: dict[nn.Module, list[str]] = {}  # each watched model, with the names of its hooks
        # These values are used wherever wandb gives none.
        self._defaults: dict[str, Any] = {"name": name, "id": name, "step": 0, "tags": (), "url": None}
        self._defaults |= dict.fromkeys(("project", "entity", "group", "notes", "path"), "")
        self._summary = _MirroredDict(self._update_summary, {})
        self._config = _MirroredDict(self._update_config, config or {})

    # The interface of a wandb run.

    @property
    def summary(self) -> _MirroredDict:
        return self._summary

    @property
    def config(self) -> _MirroredDict:
        return self._config

    @property
    def dir(self) -> str:
        """Return the folder whose files wandb uploads with the run, or a temporary one if none is logged."""
        return str(self._call(lambda run: run.dir) or scratch_folder().name)

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        """Log a row of values, which may include wandb's types such as `wandb.Image`."""
        self.remember(data)
        self._call(lambda run: self._log_row(run, data, step=step, commit=commit))

    def watch(self, models: Any, *arguments: Any, **options: Any) -> None:
        """Log histograms of the models' gradients or parameters, as `wandb.watch` does."""
        if self._thread is None:
            return
        if len(arguments) < 4:
            # wandb numbers the models of a whole process, which would give each run's charts other names.
            options.setdefault("idx", len(self._watched))
        for model in models if isinstance(models, list | tuple) else [models]:
            self._watched.setdefault(model, [])
        with self._hook_names_in_place():
            self._call(lambda run: run.watch(models, *arguments, **options))

    def unwatch(self, models: Any = None) -> None:
        """Remove the hooks that `watch` added, from all models by default."""
        if self._watched:
            with self._hook_names_in_place():
                self._call(lambda run: run.unwatch(models))

    def finish(self, *_: object, **__: object) -> None:
        """Do nothing. ebmlab finishes the run itself, after it has logged the scores."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._thread and name.startswith("add_"):
            raise AttributeError(
                f"logger.experiment.{name} is a TensorBoard call that has no counterpart in wandb. "
                "Run with logger=tensorboard."
            )
        default = self._defaults.get(name, _IGNORED)
        if self._thread is None or not self._thread.is_working:
            return default
        if not inspect.isfunction(inspect.getattr_static(self._thread.run, name)):
            return self._call(lambda run: getattr(run, name), default)

        def method(*arguments: Any, **options: Any) -> Any:
            return self._call(lambda run: getattr(run, name)(*arguments, **options), _IGNORED)

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
            return
        self._defaults[name] = value
        self._call(lambda run: setattr(run, name, value))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RunProxy, ()  # A thread cannot be copied, so a copy logs nothing.

    # The interface of TensorBoard's writer.

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: int | None = None, *_: Any, **__: Any
    ) -> None:
        self.log_built(tag, lambda: float(_as_array(scalar_value).item()), global_step)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        *_: Any,
        **__: Any,
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: object = None,
        dataformats: str = "CHW",
    ) -> None:
        self.add_images(tag, [img_tensor], global_step, dataformats=f"N{dataformats}")

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: object = None,
        dataformats: str = "NCHW",
    ) -> None:
        def build() -> Any:
            channels_first = dataformats.endswith("CHW")
            return wandb_images([as_uint8_image(image, channels_first) for image in img_tensor], {})

        self.log_built(tag, build, global_step)

    def add_figure(
        self, tag: str, figure: Any, global_step: int | None = None, close: bool = True, *_: Any, **__: Any
    ) -> None:
        figures = figure if isinstance(figure, list) else [figure]
        self.log_built(tag, lambda: wandb_images(figures, {}), global_step)
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            for one in figures:
                pyplot.close(one)

    def add_histogram(
        self, tag: str, values: Any, global_step: int | None = None, *_: Any, **__: Any
    ) -> None:
        self.log_built(tag, lambda: wandb_object("Histogram", _as_array(values).ravel()), global_step)

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, *_: Any, **__: Any
    ) -> None:
        self.log_built(tag, lambda: wandb_object("Table", ["text"], [[text_string]]), global_step)

    def flush(self) -> None:
        """Do nothing, because wandb writes as it goes."""

    close = finish

    # For the loggers.

    def log_built(self, key: str, build: Callable[[], Any], step: int | None, wait: bool = True) -> None:
        """Log the value that `build` returns at a training step. It is built only if wandb is in use."""

        def log(run: Any) -> None:
            self._log_row(run, with_step({key: build()}, step))

        if wait:
            self._call(log)
        elif self._thread:
            self._thread.send(log, is_essential=False)

    def remember(self, values: Mapping[str, Any]) -> None:
        """Keep the latest numbers in our copy of the summary, as wandb does in its own."""
        dict.update(self._summary, {key: value for key, value in values.items() if isinstance(value, Real)})

    def _call(self, function: RunFunction, default: Any = None) -> Any:
        return self._thread.call(function, default) if self._thread else default

    def _log_row(self, run: Any, values: Mapping[str, Any], **options: Any) -> None:
        assert self._thread
        run.log(values, **options)
        self._thread.note_media(values)

    def _update_summary(self, values: dict[str, Any]) -> None:
        self._call(lambda run: run.summary.update(values))

    def _update_config(self, values: dict[str, Any]) -> None:
        self._call(lambda run: run.config.update(values, allow_val_change=True))

    @contextmanager
    def _hook_names_in_place(self) -> Iterator[None]:
        """Let wandb's attribute stay on the models only within the block.

        Otherwise it would be stored as a part of the model's state, which no other logger could restore.
        """
        for model, names in self._watched.items():
            vars(model)[_HOOK_NAMES] = names
        try:
            yield
        finally:
            for model in self._watched:
                self._watched[model] = vars(model).pop(_HOOK_NAMES, [])


def with_step(values: Mapping[str, Any], step: int | None) -> dict[str, Any]:
    """Return a row with the training step, which is the horizontal axis of every chart."""
    return dict(values) if step is None else {**values, "step": step}


def _as_array(values: Any) -> np.ndarray:
    return values.detach().cpu().double().numpy() if isinstance(values, Tensor) else np.asarray(values)


@cache
def scratch_folder() -> TemporaryDirectory[str]:
    """Return a folder for files that nobody will read. It is deleted when the process ends."""
    return TemporaryDirectory(prefix="ebmlab-")


@contextmanager
def as_global_run(proxy: RunProxy) -> Iterator[None]:
    """Point `wandb.run`, `wandb.log` and their like at `proxy` within the block. This imports no wandb."""
    wandb = sys.modules.get("wandb")
    namespace = vars(wandb) if wandb else {}
    ours = {name: getattr(proxy, name) for name in _MODULE_LEVEL_NAMES} | {"run": proxy}
    previous = {name: namespace.get(name) for name in ours}
    namespace.update(ours)
    try:
        yield
    finally:
        if namespace["run"] is proxy:  # Otherwise the user's code has started a run of its own.
            namespace.update(previous)
