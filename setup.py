from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

# rl-zoo imports requests and the plotting libraries without requiring them, and its record_video needs moviepy and pygame.
ZOO = [
    "rl-zoo3>=2.9,<3",
    "ruamel.yaml>=0.19",
    "charset-normalizer",
    "requests",
    "pandas",
    "matplotlib>=3.7",
    "seaborn",
    "moviepy",
    "pygame-ce",
]
ZOO += ["scipy>=1.15", "loky"]  # for compare
RAY = [*ZOO, "ray>=2.40"]
TEXT = ["transformers>=5.27,<6", "peft>=0.22"]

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
        "gymnasium>=1.0,<2",
        "stable-baselines3>=2.9,<3",
        "torch>=2.8,<3",
        "numpy>=1.24,<3",
        "tensorboard",
        "tqdm",
        "rich",
        "cloudpickle",
        "filelock",
        "psutil",
        "pydantic>=2.5,<3",
        "threadpoolctl>=3",
    ],
    extras_require={
        "zoo": ZOO,
        "ray": RAY,
        "text": TEXT,
        "dev": [
            *RAY,
            *TEXT,
            *("pytest", "pytest-xdist", "hypothesis", "ruff", "mypy", "types-psutil"),
            *("mujoco", "imageio", "box2d", "minigrid", "datasets", "onnx", "onnxruntime", "sphinx", "myst-parser", "furo"),
            *("nbclient", "ipykernel", "simpy", "dm_control", "shimmy", "ale-py", "opencv-python-headless", "networkx"),
            *("gymnasium-robotics", "JSSEnv", "MinAtar"),
        ],
    },
    entry_points={"console_scripts": ["sb3-hybrid-grpo=sb3_hybrid_grpo.cli:main"]},
    classifiers=["Programming Language :: Python :: 3", "Topic :: Scientific/Engineering :: Artificial Intelligence"],
)
