"""Each kind of export, run as its users run it, behind one call: ``action, state = run(observation, state, **inputs)``."""

import ctypes
import re
import runpy
import subprocess

import numpy as np
import onnxruntime

STRICT = ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]


class InPython:
    suffix = ".py"

    def __init__(self, path):
        self.module = runpy.run_path(str(path))

    def __call__(self, observation, state=None, **inputs):
        if "state" in self.module["act"].__wrapped__.__code__.co_varnames:
            return self.module["act"](observation, **inputs, state=state)
        return self.module["act"](observation, **inputs), None


class InC:
    """It knows only what the file says: the declaration, the sizes, and the places of a dict's parts."""

    suffix = ".c"

    def __init__(self, path):
        library, source = path.with_suffix(".so"), path.read_text()
        subprocess.run([*STRICT, "-O1", "-shared", "-fPIC", path, "-o", library, "-lm"], check=True)
        prefix, arguments = re.search(r"^void (\w+)_act\((.*)\);$", source, re.M).groups()
        self.function = ctypes.CDLL(str(library))[f"{prefix}_act"]
        sizes = dict(re.findall(rf"^#define {prefix.upper()}_(\w+)_SIZE (\d+)$", source, re.M))
        self.sizes = {name: int(sizes[name.upper()]) for name in re.findall(r"\*(\w+)", arguments)}
        places = re.findall(r"observation\[(\d+)[.\d]*\]: the observation's (.*) as the env gives it", source)
        self.places = {eval(key): int(first) for first, key in places}

    def __call__(self, observation, state=None, **inputs):
        arrays = {name: np.zeros(size, np.float32) for name, size in self.sizes.items()}
        for key, first in self.places.items():
            arrays["observation"][first : first + np.size(observation[key])] = np.ravel(observation[key])
        for name, value in (inputs | {"state": state, "observation": None if self.places else observation}).items():
            if value is not None:
                arrays[name][:] = np.ravel(value)
        self.function(*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays.values()))
        return arrays["action"], arrays.get("state")


class InOnnx:
    suffix = ".onnx"

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path.read_bytes(), options)
        self.shapes = {port.name: port.shape[1:] for port in self.session.get_inputs()}

    def __call__(self, observation, state=None, **inputs):
        if not isinstance(observation, dict):
            inputs["observation"] = observation
        else:
            inputs |= {
                key if key in self.shapes and f"observation.{key}" not in self.shapes else f"observation.{key}": part
                for key, part in observation.items()
            }
        if "state" in self.shapes and "state" not in inputs:
            inputs["state"] = np.zeros(self.shapes["state"]) if state is None else state
        batch = {name: np.float32(inputs[name]).reshape(1, *shape) for name, shape in self.shapes.items()}
        action, *states = self.session.run(None, batch)
        return action[0], states[0][0] if states else None


RUNNERS = [InPython, InC, InOnnx]


def exported(model, folder, name="pump"):
    for runner in RUNNERS:
        model.export(folder / f"{name}{runner.suffix}")
    return [runner(folder / f"{name}{runner.suffix}") for runner in RUNNERS]
