"""Add a user's ordinary attributes to checkpoints, and check that a resume is whole."""

import random
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from ebmlab.runs.user.attributes import Attributes
from ebmlab.runs.user.examples import flattened
from ebmlab.runs.user.project import Project
from ebmlab.training.checkpoints import RestoreError, State
from ebmlab.training.resume import is_stateful

KEY = "ebmlab_attributes"
_FRAMEWORKS = ("ebmlab.", "pytorch_lightning.callbacks.", "lightning.pytorch.callbacks.")


def attributes_of(project: Project, with_loader: bool = False) -> Attributes:
    """Find the attributes of the module, the DataModule and the user's own callbacks."""
    _ = project.module.hparams  # Lightning makes this attribute when it is first read.
    roots = {"module": project.module, "datamodule": project.data}
    managed = list(project.module.state_dict(keep_vars=True).values())
    if trainer := project.trainer:
        own = [one for one in trainer.callbacks if not type(one).__module__.startswith(_FRAMEWORKS)]
        roots |= {f"{type(callback).__name__}[{number}]": callback for number, callback in enumerate(own)}
        managed += [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
    if with_loader:
        loaders = flattened(trainer.train_dataloader)
        managed += filter(is_stateful, loaders)
        roots["train_dataloader"] = loaders
        # Python's and NumPy's global functions are methods of these two generators.
        roots["generators"] = SimpleNamespace(
            torch=torch.default_generator,
            numpy=np.random.get_state.__self__,  # type: ignore[attr-defined]
            python=random.getstate.__self__,  # type: ignore[attr-defined]
        )
    return Attributes(roots, managed)


class AttributeKeeper(Callback):
    """Keep the attributes in the run's own checkpoints, and restore them where training resumes.

    `saved` is the checkpoint that the run resumes from, and `is_saving` says whether one is being written.
    """

    def __init__(self, project: Project, saved: State | None, is_saving: Callable[[], object]) -> None:
        self.project = project
        self.saved = saved
        self.is_saving = is_saving
        self.initial: dict[str, str] = {}  # the hashes from before training

    def final_snapshot(self) -> State:
        """Return the snapshot for model.pt, which holds none of the data."""
        return attributes_of(self.project).snapshot(self.initial, with_datasets=False)

    def on_fit_start(self, *_: object) -> None:
        self.initial = attributes_of(self.project).hashes()

    def on_train_start(self, *_: object) -> None:
        everything = attributes_of(self.project, with_loader=True).hashes()
        self.initial |= {path: digest for path, digest in everything.items() if path.startswith("train_data")}

    def on_save_checkpoint(self, _: Trainer, __: LightningModule, checkpoint: State) -> None:
        if self.is_saving():
            attributes = attributes_of(self.project, with_loader=True)
            checkpoint[KEY] = attributes.snapshot(self.initial, with_datasets=True)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._restore(trainer, module) and not any(map(is_stateful, flattened(trainer.train_dataloader))):
            # Lightning made this epoch's iterator before the generators were restored. Have it make another.
            trainer.fit_loop._resuming_from_checkpoint = False

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self._restore(trainer, module)

    def _restore(self, trainer: Trainer, module: LightningModule) -> bool:
        """Restore once, and only now, because hooks such as `on_train_start` have run again and may reset."""
        saved, self.saved = self.saved, None
        if not saved or KEY not in saved:
            return False
        module.load_state_dict(saved["state_dict"], strict=module.strict_loading)
        attributes_of(self.project, with_loader=True).restore(saved[KEY], module.device)
        if lost := attributes_of(self.project, with_loader=True).differences(saved[KEY]):
            raise RestoreError(f"its checkpoint cannot restore {lost[0]}")
        for saver in trainer.checkpoint_callbacks:
            best = getattr(saver, "best_model_path", "")
            if best and saver.monitor and saver.best_model_score is None:  # type: ignore[attr-defined]
                raise RestoreError(f"its best checkpoint is no longer in {Path(best).parent}")
        return True
