from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

# `make floors-test` installs exactly the version after each >= in this file, and runs the tests.
ZOO = [
    *("rl-zoo3>=2.9.2,<3", "ruamel.yaml>=0.19"),
    # rl-zoo imports these without requiring them. The last two are for its record_video.
    *("requests>=2.32.2", "seaborn>=0.13", "moviepy>=1.0.3", "pygame-ce>=2.4"),
    # For compare
    "loky>=3.4.1",
]
RAY = ["ray>=2.61"]  # With earlier ones, other users could join the local Ray that RayVecEnv starts.
TEXT = ["transformers>=5.27,<6", "peft>=0.22"]  # These need Python 3.11.
ONNX = ["onnx>=1.17"]

setup(
    name="sb3_hybrid_grpo",
    version=(HERE / "sb3_hybrid_grpo" / "version.txt").read_text().strip(),
    description="Hybrid GRPO, GRPO and MaxRL for Stable-Baselines3",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    packages=find_packages(include=["sb3_hybrid_grpo*"]),
    package_data={"sb3_hybrid_grpo": ["py.typed", "version.txt", "zoo/hyperparams/*.yml"]},
    python_requires=">=3.10",
    install_requires=[
        "gymnasium>=1.3,<2",
        "stable-baselines3>=2.9.2,<3",
        "torch>=2.8,<3",
        "numpy>=1.24.1,<3",
        "tensorboard>=2.17",
        "tqdm>=4.66.3",
        "rich>=13",
        "array-api-compat>=1.11",
        "cloudpickle>=3",
        "cmaes>=0.12",
        "pandas>=2.1",
        "matplotlib>=3.7",
        "filelock>=3.13.1",
        "psutil>=5.9.4",
        "pydantic>=2.5,<3",
        "threadpoolctl>=3",
    ],
    extras_require={
        "zoo": ZOO,
        "ray": [*ZOO, *RAY],
        "text": TEXT,
        "onnx": ONNX,
        "dev": [
            *ZOO,
            *(f"{each}; python_version >= '3.11'" for each in [*RAY, *TEXT]),
            *ONNX,
            *("pytest", "pytest-xdist", "hypothesis", "ruff", "mypy", "import-linter", "types-psutil"),
            *("mujoco", "imageio", "box2d", "minigrid", "datasets", "onnxruntime", "sphinx", "myst-parser", "furo"),
            *("nbclient", "ipykernel", "simpy", "dm_control", "shimmy", "ale-py", "opencv-python-headless", "networkx"),
            *("gymnasium-robotics", "JSSEnv", "MinAtar", "jax", "scipy", "safetensors"),
            "minari[hdf5]; python_version >= '3.11'",
            "envpool; platform_system == 'Linux' and python_version >= '3.11'",
            "pybullet; platform_system == 'Linux' and python_version < '3.12'",  # It has no other wheels.
        ],
    },
    entry_points={"console_scripts": ["sb3-hybrid-grpo=sb3_hybrid_grpo.cli:main"]},
    classifiers=["Programming Language :: Python :: 3", "Topic :: Scientific/Engineering :: Artificial Intelligence"],
)
