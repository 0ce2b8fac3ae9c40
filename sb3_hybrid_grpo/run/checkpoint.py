"""A job's folder: one file that holds the model and how far the job has come, and a lock."""

import io
import json
import os
import pickle
import signal
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
from stable_baselines3.common.save_util import json_to_data, load_from_zip_file

from sb3_hybrid_grpo.common import signals
from sb3_hybrid_grpo.common.files import atomic_write, locked
from sb3_hybrid_grpo.common.overriding import overridden
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.run import old_checkpoints
from sb3_hybrid_grpo.run.origin import Origin
from sb3_hybrid_grpo.run.trainee import Trainee
from sb3_hybrid_grpo.run.users_code import stand_ins

FILE = "checkpoint.zip"
# Raise it when a change would make earlier releases misread a checkpoint, and add a migration and a fixture for the old one.
FORMAT_VERSION = 3


class Terminated(SystemExit):
    """SIGTERM, as an exception that clean-ups see."""


def saved_seed(folder: str | Path) -> int | None:
    """That of the job in a folder, if there is one."""
    return _read(path)[0]["job"]["seed"] if (path := Path(folder) / FILE).exists() else None


def _read(path: Path) -> tuple[dict[str, Any], bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (member := archive.testzip()) is not None:
                raise ValueError(f"its {member} has a wrong checksum")
            header, progress = json.loads(archive.read("job.json")), archive.read("progress.pickle")
        newer = header["format_version"] > FORMAT_VERSION
    except Exception as error:  # zipfile has an error of its own for each field that can be damaged.
        raise OptionError(
            f"{path} is damaged, or is no checkpoint ({error}). It was left as it is. Move it away to start the job anew."
        ) from error
    if newer:
        raise OptionError(f"{path} was written by a later release of sb3_hybrid_grpo. Upgrade the package to go on with it.")
    return header, progress


def _saved_state(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        state = json.loads(archive.read("data")).get("_state", {})
    return json_to_data(json.dumps({"_state": state}))["_state"]


class Checkpoints:
    """:param job: from ``describe_job``
    :param origin: the env and the policy that the job starts from
    """

    def __init__(self, folder: str | os.PathLike[str], seconds: float, job: dict[str, Any], origin: Origin) -> None:
        self.path, self.seconds, self.job, self.origin = Path(folder) / FILE, seconds, job, origin
        self._saved_at = time.monotonic()

    @contextmanager
    def held(self) -> Iterator[None]:
        """The folder is this job's alone, and SIGTERM raises ``Terminated``."""

        def terminate(number: int, frame: Any) -> None:
            raise Terminated(128 + number)

        with ExitStack() as stack:
            stack.enter_context(locked(self.path.parent, "job"))
            for leftover in self.path.parent.glob(f".{FILE}.*.partial"):
                leftover.unlink()
            # A handler of the user's own decides for itself whether the run ends.
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                stack.enter_context(signals.handled(signal.SIGTERM, terminate))
            yield

    def load(self, model: Trainee) -> dict[str, Any] | None:
        """Give the model its saved weights and optimizer. :return: the progress that was saved, or None for a new job"""
        if not self.path.exists():
            self.origin.begin()
            return None
        header, pickled = _read(self.path)
        self._refuse(self._changes(header, model.plan.unused))
        progress = pickle.loads(pickled)
        if progress["finished"] and model.n_updates > progress["model"]["_n_updates"]:
            raise OptionError(
                f"The job in {self.path.parent} has finished, and this model has trained on since. Name another folder."
            )
        _, parameters, _ = load_from_zip_file(self.path, load_data=False, device=model.device)
        if "origin" in progress:
            self._refuse(self.origin.take_up(progress["origin"], parameters["policy"]))
        elif not progress["finished"]:
            self.origin.begin(knows_start=False)
        model.set_parameters(parameters, device=model.device)
        if "_state" not in progress["model"]:  # It can hold a whole replay buffer, so the file has it only once.
            progress["model"]["_state"] = _saved_state(self.path)
        return progress

    def _changes(self, header: dict[str, Any], unused: frozenset[str]) -> list[str]:
        """What an earlier release has not saved is not compared."""
        saved, changes = header["job"], []
        if header["format_version"] < 3:
            # Options with no effect were taken then, and are refused now.
            saved = {key: value for key, value in old_checkpoints.upgraded_job(header).items() if key not in unused}
            changes = old_checkpoints.changed_arguments(header, self.origin.arguments)
        return changes + [
            f"{key} was {saved[key]!r}, and is now {self.job[key]!r}"
            for key in saved
            if key in self.job and json.dumps(saved[key]) != json.dumps(self.job[key])
        ]

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise OptionError(
                f"{self.path.parent} holds another job: {'; '.join(changes[:3])}. Name another folder, or run the job as it "
                f"was begun. To train its model on in another way, load {self.path}."
            )

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.seconds

    def save(self, model: Trainee, progress: dict[str, Any]) -> None:
        """The file is a saved model with two more members, so ``load`` opens it."""
        with signals.deferred():
            content = io.BytesIO()
            with overridden(model, **stand_ins(model.describe())):
                model.save(content)
            with zipfile.ZipFile(content, "a") as archive:
                archive.writestr("job.json", json.dumps({"format_version": FORMAT_VERSION, "job": self.job}))
                archive.writestr("progress.pickle", cloudpickle.dumps(progress | {"origin": self.origin.saved}))
            with atomic_write(self.path) as file:
                file.write(content.getbuffer())
        self._saved_at = time.monotonic()
