"""Describe a checked run, which can be handed to any process. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import BaseFileLock, FileLock

from ebmlab.store.manifests import RunReference
from ebmlab.store.records import Config, Metric, RunFolder


@dataclass(frozen=True)
class Run:
    """Hold everything that the checks found out about one run."""

    id: str
    evaluation: str  # the id of the scoring that was asked for
    folder: RunFolder
    config: Config
    data_name: str
    data_digest: str
    preprocessing_digest: str  # a hash of the data's names and scales
    stands_in_for: str | None  # the data set that was asked for, if a substitute is used
    backend: str  # empty if the run goes to another machine, which then checks it again
    metrics: dict[str, Metric]  # empty if they are known only after training
    provenance_keys: frozenset[str]  # the dotted keys that do not affect results
    group: str  # the table cell that the run belongs to, for wandb
    training_data_digest: str = ""  # for a user's loaders, whose `data_digest` covers only held-out data
    needs: dict[str, "Run"] = field(default_factory=dict)  # the runs that must finish first
    overrides: tuple[str, ...] = ()  # how another run asked for this one, if it is a prerequisite
    code: dict[str, str] = field(default_factory=dict)  # hashes of the code that would train it today
    files: dict[str, str] = field(default_factory=dict)  # hashes of the files that its settings name
    scoring_code: dict[str, str] = field(default_factory=dict)
    extractor_digest: str = ""  # a hash of the weights that scoring uses, such as the FID network's
    other_code: bool = False  # whether `reuse=any_code` adopted a folder that other code made
    reason: str = ""  # what has changed, if an earlier run had these settings
    label: str = ""  # for progress lines: its row in a study, or the settings that its sweep varies
    pilot: "Run | None" = None  # the run that chooses its β, if it asks for a gradient ratio
    awaits_pilot: bool = False  # if so, its β, id and folder are placeholders, and it must not be trained

    @property
    def runs_dir(self) -> Path:
        return self.folder.path.parent

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def title(self) -> str:
        """Return what progress lines call the run."""
        if "pilot" in self.config:
            return f"pilot ({self.name})"
        return f"{self.label}, seed {self.config['seed']} ({self.name})" if self.label else self.name

    @property
    def key(self) -> tuple[Path, str]:
        """Return a key that two runs share if they ask for the same work."""
        return self.folder.path, self.evaluation

    @property
    def reference(self) -> RunReference:
        """Return what a manifest stores to find the run again."""
        return RunReference(seed=self.config["seed"], folder=self.name, evaluation=self.evaluation)

    @property
    def declares_directions(self) -> bool:
        return any(metric.better for metric in self.metrics.values())

    @property
    def data_facts(self) -> dict[str, str]:
        """Return what the run's record says about its data."""
        facts = {"name": self.data_name, "digest": self.data_digest, "coding": self.preprocessing_digest}
        if self.training_data_digest:
            facts["training"] = self.training_data_digest
        return facts

    def lock(self, blocking: bool = True) -> BaseFileLock:
        """Return the lock that a process holds while it works on the run.

        The operating system releases it when the process dies, so it is never stale.
        """
        return FileLock(self.folder.lock, blocking=blocking)

    def is_done(self) -> bool:
        """Return whether nothing is left to do. A diverged run is done, as it would only diverge again."""
        record = self.folder.read()
        if record is None:
            return False
        if record.status == "diverged":
            return True
        return record.status == "finished" and self.evaluation in record.evaluations


def with_prerequisites(runs: Sequence[Run]) -> list[Run]:
    """Return the runs without repeats, after the runs and the pilots that the unfinished ones need."""
    pilots = [run.pilot for run in runs if run.pilot and run.awaits_pilot]
    needed = [need for run in (*pilots, *runs) if not run.is_done() for need in run.needs.values()]
    return list({run.key: run for run in (*needed, *pilots, *runs)}.values())
