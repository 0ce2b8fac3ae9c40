"""Saved models: their format version, and what a load takes from them."""

import base64
import json
import warnings
import zipfile
from typing import Any, NamedTuple

from stable_baselines3.common.save_util import json_to_data, open_path

from sb3_hybrid_grpo import migrations
from sb3_hybrid_grpo.common.tokens import without_tokens
from sb3_hybrid_grpo.errors import OptionError
from sb3_hybrid_grpo.options import OPTIONS, attribute_of, defaults_of, parse_option, parse_options
from sb3_hybrid_grpo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_hybrid_grpo.text_spaces import is_text

# Raise it when a change would make earlier releases misread a file, and add a migration and fixtures for the old one.
FORMAT_VERSION = 4
# What a model takes from the file of another algorithm, besides the policy. All other options start from their defaults.
INHERITED = {"gamma", "use_sde", "sde_sample_freq", "policy_kwargs", "verbose", "seed", "tensorboard_log", "stats_window_size"}
# These say what the task is, so they pass between the algorithms that have them.
OUTCOMES = {"use_masking", "success", "reward_funcs", "reward_weights", "max_episode_steps", "limits"}
OF_CONTROLLER = {"controller", "tune", "correction"}


def read_header(path: Any) -> dict[str, Any]:
    """The attributes in a saved model, with nothing unpickled. A file of a newer format is refused."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a model that Stable-Baselines3 saved, or it is damaged: {error}") from error
    finally:
        if file is not path:
            file.close()
    version = header.get("format_version", 0)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release of sb3_hybrid_grpo reads up to {FORMAT_VERSION}. "
            "Upgrade the package to open it."
        )
    if "clip_range" not in header:
        raise ValueError(f"{path} was not saved by PPO, HybridGRPO, GRPO or MaxRL.")
    return header


def unpickled(header: dict[str, Any], name: str, custom_objects: dict[str, Any]) -> Any:
    """One attribute, as SB3 will load it."""
    return json_to_data(json.dumps({name: header.get(name)}), custom_objects).get(name)


class Loading(NamedTuple):
    attributes: dict[str, Any]  # that replace the saved ones
    custom_objects: dict[str, Any]


def prepare_load(algorithm: Any, header: dict[str, Any], keywords: dict[str, Any], custom_objects: dict[str, Any]) -> Loading:
    """Check the keyword arguments of ``load``, and work out what else must not be taken from the file."""
    defaults = defaults_of(algorithm)
    keywords, custom_objects = _pass_tokens(header, dict(keywords), custom_objects)
    public = {name for name in header if not name.startswith("_") and name not in OPTIONS}
    # SB3 would ignore custom objects that the file does not have.
    unsaved = {name: value for name, value in custom_objects.items() if name in defaults and name not in header}
    given = parse_options(algorithm.__name__, unsaved | keywords, defaults.keys() | public)
    scaled = header.get("scale_observations", False)
    if given.get("scale_observations", scaled) != scaled:
        raise OptionError(f"scale_observations must stay {scaled}: the saved weights were trained on such inputs.")

    # Derived options are derived again, since the env or the other options may have changed.
    fresh: dict[str, Any] = dict.fromkeys(header.get("_automatic", ()))
    if foreign := header.get("algorithm") != algorithm._name:
        kept = INHERITED | (OUTCOMES & header.keys()) | OF_CONTROLLER
        fresh = {name: value for name, value in defaults.items() if name not in kept}
        if lost := [name for name in ("success", "reward_funcs") if header.get(name) is not None and name not in defaults]:
            warnings.warn(f"{algorithm.__name__} learns from the env's rewards, and drops the file's {lost[0]}.", stacklevel=3)
        fresh["num_simulator_steps"] = header.get("num_simulator_steps", header["num_timesteps"])
        if "sb3_contrib.common.maskable" in str(header.get("rollout_buffer_class")):
            fresh["use_masking"] = True
            fresh["policy_class"] = custom_objects.get("policy_class") or _twin_of_saved_policy(header["policy_class"])
        saved = unpickled(header, "_state", custom_objects) or {}
        fresh["_state"] = {"wrapping": saved.get("wrapping")}
        fresh |= dict.fromkeys(header.keys() & {"_reference", "_lost_simulator", "_facts"})
    else:
        fresh |= migrations.options_of(header)
        fresh |= migrations.estimator_of(header) if "learn_from" in defaults else {}
    if foreign and header.get("_controller") is not None:
        fresh["_state"]["control"] = saved["control"] | {"progress": None}
        fresh |= dict.fromkeys({"correction"} & {*header["_automatic"]})
    if "controller" in given and (given["controller"] is None) != (header.get("_controller") is None):
        raise OptionError(
            "A policy that was saved with a controller is a correction to it, and one that was saved without is none. So load "
            "can replace a controller, but neither add nor drop one. For the controller alone, pass correction=0."
        )
    if "reward_funcs" in given and foreign:
        fresh["reward_weights"] = None
    if "simulator" in given:
        fresh["_lost_simulator"] = None
    attributes = {attribute_of(name): value for name, value in fresh.items() if name not in custom_objects}
    attributes["_from_file"] = defaults.keys() - given.keys()
    attributes |= {"scale_observations": scaled} | {attribute_of(name): value for name, value in given.items()}
    # What gets replaced need not be unpickled, which may be impossible here. SB3 compares policy_kwargs with the saved ones.
    skipped = {name: value for name, value in attributes.items() if name != "policy_kwargs"}
    return Loading(attributes, custom_objects | skipped)


def _pass_tokens(
    header: dict[str, Any], keywords: dict[str, Any], custom_objects: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """SB3 refuses ``policy_kwargs`` that differ from the saved ones, and prints both. A token must count for neither."""
    if not keywords.keys() & {"token", "policy_kwargs"}:
        return keywords, custom_objects
    saved = without_tokens(unpickled(header, "policy_kwargs", custom_objects))
    given = parse_option("policy_kwargs", keywords.get("policy_kwargs", saved)) or {}
    if without_tokens(given) != saved:
        return keywords | {"policy_kwargs": without_tokens(given)}, custom_objects | {"policy_kwargs": saved}
    if "token" in keywords and is_text(unpickled(header, "action_space", custom_objects)):
        given = given | {"model_kwargs": {**(given.get("model_kwargs") or {}), "token": keywords.pop("token")}}
    return keywords | {"policy_kwargs": given}, custom_objects | {"policy_kwargs": given}


def _twin_of_saved_policy(saved: dict[str, Any]) -> type:
    """By the name in its pickle, so that sb3-contrib need not be installed."""
    pickled = base64.b64decode(saved[":serialized:"])
    if not saved.get("__module__", "").startswith("sb3_contrib"):
        raise OptionError(
            "The file has a maskable policy class of its own. Write it as a subclass of ActorCriticPolicy, "
            'and pass that in custom_objects={"policy_class": ...}.'
        )
    return CnnPolicy if b"CnnPolicy" in pickled else MultiInputPolicy if b"MultiInput" in pickled else MlpPolicy
