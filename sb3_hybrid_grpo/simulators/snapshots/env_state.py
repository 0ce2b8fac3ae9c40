"""Which objects make up the state of one env with its wrappers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from sb3_hybrid_grpo.common import randomness
from sb3_hybrid_grpo.simulators.reach.objects import reachable
from sb3_hybrid_grpo.simulators.silence import muted
from sb3_hybrid_grpo.simulators.snapshots.catalog import module_of
from sb3_hybrid_grpo.simulators.snapshots.graph import Snapshot
from sb3_hybrid_grpo.simulators.snapshots.kinds import Keyed, Kind, Slots
from sb3_hybrid_grpo.simulators.snapshots.outside import Outside, display_names
from sb3_hybrid_grpo.vec.masks import METHOD, Layout
from sb3_hybrid_grpo.vec.wrappers import Tally, is_observer, layers, monitor_of, name_of, observers_bypassed

# What Gymnasium notes about an env as it is made.
RECORDS = ("_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "metadata", "observation_structure")


class EnvState:
    """The env's objects, what its code keeps outside them, and which heavy ones all snapshots may share."""

    def __init__(self, env: gym.Env, masked: bool = False) -> None:
        self.env, self.core, self.name = env, env.unwrapped, name_of(env)
        self.layout = Layout(env.action_space) if masked else None
        self.layers = [layer for layer in layers(env) if not is_observer(layer)]
        # Held here, so that their ids are not given to other objects.
        self._skipped = [layer for layer in layers(env) if is_observer(layer)] + randomness.global_generators()
        self._skipped += [vars(each)[name] for each in self.layers for name in RECORDS if name in vars(each)]
        self.skip = set(map(id, self._skipped))
        # Those of Gymnasium's NormalizeObservation and NormalizeReward.
        self.statistics = [value for each in self.layers for value in vars(each).values() if isinstance(value, RunningMeanStd)]
        monitor = monitor_of(env)
        #: For a Monitor under wrappers that may change the rewards.
        self.tally = Tally(monitor) if monitor in layers(self.layers[0]) and is_observer(monitor) else None
        #: Whether its resets seed a generator, so that the numbers are part of the task, and which global ones they seed.
        self.seeds_itself, self.seeded_globals = False, list[Any]()
        self.shared: list[tuple[Any, Snapshot]] = []
        self._unshared: list[Snapshot] = []
        self._last_written: set[int] = set()
        self._only_displayed: set[type] = set()
        self._human = False
        self.outside = Outside(self.layers, ())
        self.look_outside()

    def mask(self, when: str) -> np.ndarray:
        """That of the present state, whose episode must not have ended. It is empty where there is no masking."""
        if self.layout is None:
            return np.ones(0, bool)
        return self.layout.checked(self.env.get_wrapper_attr(METHOD)(), 1, lambda: f"{when}, {self.name}")[0]

    def look_outside(self) -> None:
        """Follow the code of the objects that it holds now."""
        self.outside = Outside(self.layers, self.walk(skim=True).items())

    def walk(self, special: dict[int, Kind] = {}, with_generators: bool = True, skim: bool = False) -> Snapshot:  # noqa: B006
        """See ``Snapshot``."""
        roots = self.layers + self.outside.roots + self.seeded_globals
        return Snapshot(roots, self.skip, self.outside.kinds | special, with_generators, skim)

    def keep_streams(self, seeded_globals: list[Any]) -> None:
        """From now on its generators are state like any other, which no branch reseeds within an episode."""
        self.seeds_itself, self.seeded_globals = True, seeded_globals
        self.skip -= set(map(id, seeded_globals))

    # What cannot be seen

    def holders(self) -> list[tuple[str, Any]]:
        return [(f"self.{name}", value) for each in self.layers for name, value in vars(each).items()] + self.outside.values()

    def _under(self, value: Any) -> list[Any]:
        return reachable(value, self.skip | set(map(id, self.layers)))

    def describe(self, item: Any) -> str:
        """Its class, and the attribute or global that leads to it."""
        names = (name for name, value in self.holders() if any(each is item for each in self._under(value)))
        what = f"{module_of(type(item))}.{type(item).__name__}".removeprefix("builtins.").lstrip(".")
        return f"the {what}" + (f" in {name}" if (name := next(names, None)) else "")

    def changing_sets(self, snapshot: Snapshot) -> list[Any]:
        """Those that the env's code may change, however seldom it does."""
        holders = [saved for kind, _, saved in snapshot.pieces() if isinstance(kind, Keyed)]
        names = self.outside.changed_in_place
        return [value for saved in holders for name, value in saved.items() if isinstance(value, set) and name in names]

    def doubt(self, hidden: list[Any]) -> str:
        """Why a snapshot with these hidden objects may be incomplete, if it may. Windows and fonts are no state."""
        if all(type(item) in self._only_displayed for item in hidden):
            return ""
        shown, used = set[type](), set[type]()
        display = {f"self.{name}" for name in display_names(self.layers)}
        for name, value in self.holders():
            (shown if name in display else used).update(map(type, self._under(value)))
        self._only_displayed |= shown - used
        for item in hidden:
            if type(item) not in self._only_displayed:
                problem = "changes, and its order" if isinstance(item, set) else "has state that"
                return f"{self.describe(item)} {problem} cannot be saved"
        return ""

    # Heavy data

    def share(self, items: Iterable[Any]) -> None:
        """Leave these objects out of snapshots. One copy of each is kept, to notice and undo a write."""
        others = self.skip | set(map(id, self.layers))
        for item in items:
            self.shared.append((item, Snapshot([item], others - {id(item)})))
            self.skip.add(id(item))

    def share_constants(self, start: Snapshot, changed: set[int]) -> None:
        """Share the heavy objects of ``start`` that the env still holds, and whose ids are not among the ``changed``."""
        if constants := start.heavy_constants(changed | set(map(id, self.layers)) | self.outside.kinds.keys()):
            held = set(map(id, self.walk(skim=True).items()))
            self.share([item for item in constants if id(item) in held])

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

    def restore_unshared(self) -> None:
        """Before a state is restored that may date from when they were shared."""
        for contents in self._unshared:
            contents.restore()

    def _take_written(self) -> list[tuple[Any, Snapshot]]:
        written = [entry for entry in self.shared if entry[1].changes()]
        self.skip -= {id(item) for item, _ in written}
        self.shared = [entry for entry in self.shared if id(entry[0]) in self.skip]
        return written

    # What branches must not leave behind

    def ambient_generators(self) -> dict[int, Any]:
        """Generators that an env could draw from, though few do: the global ones and its spaces', by a lasting place."""
        generators = randomness.global_generators() + [space.np_random for space in self._spaces()]
        return {place: each for place, each in enumerate(generators) if each not in self.seeded_globals}

    def _spaces(self) -> list[spaces.Space]:
        held = {id(value): value for each in self.layers for value in vars(each).values() if isinstance(value, spaces.Space)}
        return [each for space in held.values() for each in randomness.nested_spaces(space)]

    def save_ambient(self) -> Snapshot:
        """Those generators, and which one each space has: its ``seed`` puts in another."""
        generators, held = [*self.ambient_generators().values(), *self.seeded_globals], self._spaces()
        return Snapshot([*generators, *held], special=dict.fromkeys(map(id, held), Slots(["_np_random"])))

    def hide(self) -> None:
        """Within ``unobserved``, after a restore has brought back ``render_mode``."""
        if self._human:
            self.core.render_mode = None

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Whatever the env does in here is not recorded, shown or logged, and leaves the ambient generators as they were."""
        with muted(), observers_bypassed(self.env, self.tally):
            ambient, self._human = self.save_ambient(), self.core.render_mode == "human"
            try:
                self.hide()
                yield
            finally:
                ambient.restore()
                if self._human:
                    self.core.render_mode, self._human = "human", False
