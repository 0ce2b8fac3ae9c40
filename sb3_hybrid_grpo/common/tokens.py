"""Keeping Hugging Face's access tokens out of files and messages."""

import re
from collections.abc import Mapping
from typing import Any

NAMES = ("token", "use_auth_token", "hf_token", "authorization")
# In a command line, in JSON, or in the Python text that rl-zoo takes as policy_kwargs: by its name, or by its form.
IN_TEXT = re.compile(rf"""(\b(?:{"|".join(NAMES)})["']?\s*[:=]\s*)(["']).*?\2|(["']?)\bhf_[A-Za-z0-9]{{30,}}\3""", re.I)


def without_tokens(value: Any, for_the_hub: bool = False) -> Any:
    """The value itself if it holds none. Of ``model_kwargs`` what is left is as if no token had been given.

    :param for_the_hub: whether it lies within ``model_kwargs``. Elsewhere a "token" may be anything, so its form decides.
    """
    if isinstance(value, str):
        return text if (text := IN_TEXT.sub(r"\1None", value)) != value else value
    if isinstance(value, list):
        return value if all(without_tokens(each) is each for each in value) else list(map(without_tokens, value))
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, each in value.items():
        if not (for_the_hub and str(key).lower() in NAMES and each is not False):
            within = for_the_hub or key == "model_kwargs"
            clean = None if key in NAMES and isinstance(each, str) and each.startswith("hf_") else without_tokens(each, within)
            if clean is each or not (within and clean == {}):
                kept[key] = clean
    return value if len(kept) == len(value) and all(kept[key] is value[key] for key in kept) else kept
