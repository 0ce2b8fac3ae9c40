"""Saving and restoring one env with its wrappers."""

import inspect
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from sb3_hybrid_grpo.errors import BranchingError
from sb3_hybrid_grpo.simulators import luck
from sb3_hybrid_grpo.simulators.graph import Snapshot, generators_of
from sb3_hybrid_grpo.simulators.kinds import File, Kind, Opaque, Slots
from sb3_hybrid_grpo.simulators.outside import outside_generators
from sb3_hybrid_grpo.wrappers import is_observer, layers, name_of, observers_bypassed

# What Gymnasium notes about an env as it is made.
RECORDS = ("_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "metadata", "observation_structure")


class OwnState(Kind):
    """An env or wrapper with ``get_state`` and ``set_state``. States are pickled, so they may alias the env's insides."""

    def save(self, item: Any) -> bytes:
        state = item.get_state()
        try:
            return cloudpickle.dumps(state)
        except (TypeError, pickle.PicklingError) as error:
            raise BranchingError(f"{type(item).__name__}.get_state() returned what cannot be copied: {error}.") from error

    def restore(self, item: Any, saved: Any) -> None:
        item.set_state(pickle.loads(saved))

    def children(self, item: Any) -> Iterable[Any]:
        return generators_of(item.unwrapped, depth=3) + ([] if item is item.unwrapped else generators_of(item))


def _keeps_own_state(layer: Any) -> bool:
    """MuJoCo envs have a ``set_state`` too, which takes two arguments and means something else."""
    try:
        inspect.signature(type(layer).get_state).bind(layer)
        inspect.signature(type(layer).set_state).bind(layer, None)
    except (AttributeError, TypeError):
        return False
    return True


class EnvState:
    """Knows which objects make up an env's state, and which heavy ones all snapshots may share."""

    def __init__(self, env: gym.Env) -> None:
        self.env, self.core = env, env.unwrapped
        self.layers = [layer for layer in layers(env) if not is_observer(layer)]
        self.skip = {id(layer) for layer in layers(env) if is_observer(layer)}
        # Held here, so that their ids are not given to other objects.
        self._records = [vars(each)[name] for each in self.layers for name in RECORDS if name in vars(each)]
        self.skip.update(map(id, self._records))
        self.owners = [layer for layer in self.layers if _keeps_own_state(layer)]
        # Those of Gymnasium's NormalizeObservation and NormalizeReward.
        self.statistics = [value for each in self.layers for value in vars(each).values() if isinstance(value, RunningMeanStd)]
        self.method, self.exact = "snapshots", True
        self._lasting: dict[int, Kind] = {id(owner): OwnState() for owner in self.owners}
        self._fleeting, self._glancing = dict(self._lasting), dict(self._lasting)
        if self.owners:
            self.method = "the env's get_state and set_state"
            self.skip |= {id(self.core)} - self._lasting.keys()
        elif any(type(value).__name__ == "b2World" for value in vars(self.core).values()):
            from sb3_hybrid_grpo.simulators import box2d  # Optional, and already loaded by the env.

            self.method, self.exact = "copies of the Box2D world", False
            self._lasting[id(self.core)], self._fleeting[id(self.core)] = box2d.Copied(), box2d.Running()
            self._glancing[id(self.core)] = box2d.Glance()
        self.shared: list[tuple[Any, Snapshot]] = []
        self._unshared: list[Snapshot] = []
        self._last_written: set[int] = set()
        self._human = False

    def save(self) -> Snapshot:
        """A state to ``restore`` at any time, and any number of times."""
        return Snapshot(self.layers, self.skip, self._lasting)

    def pause(self, with_luck: bool = True) -> Snapshot:
        """A state to ``resume`` once. That is cheaper where saving means a copy."""
        return Snapshot(self.layers, self.skip, self._fleeting, with_luck)

    def glance(self) -> Snapshot:
        """Only for noticing ``changes``. That is cheaper where saving means a copy."""
        return Snapshot(self.layers, self.skip, self._glancing)

    def save_tip(self) -> Snapshot:
        """As ``save``, for a state that is not the next of the real trajectory."""
        return Snapshot(self.layers, self.skip, {key: type(kind)() for key, kind in self._lasting.items()})

    def make_saveable(self) -> None:
        """An env's own ``get_state`` and ``set_state`` often work only after a first reset."""
        try:
            self.save().restore()
        except Exception:
            ambient = self.save_ambient()
            with observers_bypassed(self.env):
                self.env.reset()
            ambient.restore()

    def restore(self, root: Snapshot) -> None:
        for contents in self._unshared:
            contents.restore()
        self.resume(root)

    def resume(self, paused: Snapshot) -> None:
        paused.restore()
        if self._human:
            self.core.render_mode = None

    def generators(self, restored: Snapshot) -> list[Any]:
        # set_state may have put new generators in.
        return [each for owner in self.owners for each in OwnState().children(owner)] + restored.generators

    def share(self, items: Iterable[Any]) -> None:
        """Leave these objects out of snapshots. One copy of each is kept, to notice and undo a write."""
        outside = self.skip | set(map(id, self.layers))
        for item in items:
            self.shared.append((item, Snapshot([item], outside - {id(item)})))
            self.skip.add(id(item))

    def accept_writes(self) -> bool:
        """Take changes to shared objects as meant, as a curriculum's are. Return whether there were any.

        What has changed twice in a row is no constant, and is copied from now on.
        """
        written = {id(item): item for item, _ in self._take_written()}
        self.share(item for key, item in written.items() if key not in self._last_written)
        self._last_written = set(written)
        return bool(written)

    def undo_writes(self) -> bool:
        """Undo what branches wrote to shared objects, and copy those from now on. Return whether they wrote anything."""
        written = self._take_written()
        for _, contents in written:
            contents.restore()
            # The snapshots made so far lack this object, and were all made while it had these contents.
            self._unshared.append(contents)
        return bool(written)

    def _take_written(self) -> list[tuple[Any, Snapshot]]:
        written = [entry for entry in self.shared if entry[1].changes()]
        self.skip -= {id(item) for item, _ in written}
        self.shared = [entry for entry in self.shared if id(entry[0]) in self.skip]
        return written

    def ambient_generators(self) -> list[Any]:
        """Generators that an env could draw from, though few do: the global ones, its module's and its spaces'."""
        return luck.global_generators() + outside_generators(self.layers) + [space.np_random for space in self._spaces()]

    def _spaces(self) -> list[spaces.Space]:
        held = {id(value): value for each in self.layers for value in vars(each).values() if isinstance(value, spaces.Space)}
        return [each for space in held.values() for each in luck.nested_spaces(space)]

    def save_ambient(self) -> Snapshot:
        """Those generators, and which one each space has: its ``seed`` puts in another."""
        generators, held = self.ambient_generators(), self._spaces()
        return Snapshot([*generators, *held], special=dict.fromkeys(map(id, held), Slots(["_np_random"])))

    def holds_streams(self) -> bool:
        parts = Snapshot(self.layers, self.skip | self._lasting.keys()).parts
        return any(isinstance(kind, Opaque) and hasattr(item, "__next__") for kind, item, _ in parts)

    def refuse_files(self, earlier: Snapshot) -> None:
        for kind, item, saved in earlier.parts:
            if isinstance(kind, File) and not kind.matches(item, saved):
                raise BranchingError(
                    f"{name_of(self.env)} cannot be branched: its step reads from or writes to the open file "
                    f"{getattr(item, 'name', item)!r}, and that cannot be undone. "
                    "Load the data into memory, or log from a callback."
                )

    @contextmanager
    def protected(self, restores_first: bool = False) -> Iterator[None]:
        """Whatever is done to the env in here is neither recorded nor shown, and is undone at the end.

        :param restores_first: the caller restores a state before any step
        """
        home, ambient = self.pause(), self.save_ambient()
        mode = self.core.render_mode
        self._human = mode == "human"
        try:
            with observers_bypassed(self.env):
                if not (self.exact or restores_first):
                    self.restore(self.save())  # An approximate restore could not undo a step, so move to a copy first.
                elif self._human:
                    self.core.render_mode = None
                yield
            self.refuse_files(home)
        finally:
            home.restore()
            ambient.restore()
            if self._human:
                self.core.render_mode, self._human = mode, False
