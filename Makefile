PYTHON ?= python3
# The oldest that all the extras install on.
FLOOR_PYTHON ?= python3.11
BIN = .venv/bin
# Most modules are never imported, so each is compiled on first use, which must then be kept.
unexport PYTHONDONTWRITEBYTECODE
# Torch goes in first and pinned: a package that merely depends on it would pull the newest, with gigabytes of CUDA.
INSTALL = -m pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test pytest slow-test floors-test wheel-test lint check-codestyle format type doc commit-checks bench results clean

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: setup.py constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) torch
	$(BIN)/python $(INSTALL) --editable .
	touch $@

# uv installs these packages in seconds, where pip takes minutes.
.venv/.dev: .venv/.package
	$(BIN)/python $(INSTALL) uv
	$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable ".[dev]"
	touch $@

# SBX brings JAX, and RLtools MKL, so they live apart.
.venv-peers/.package: setup.py constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python $(INSTALL) torch
	.venv-peers/bin/python $(INSTALL) sbx-rl envpool "rltools[mkl]" mujoco imageio --editable ".[zoo]"
	touch $@

demo: .venv/.package
	$(BIN)/python examples/quick_start.py

test: pytest

pytest: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet -m "not slow"

slow-test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet -m slow

# The oldest version of each package that setup.py allows. On Linux that torch brings gigabytes of CUDA.
# uv finds the test tools that go with such old packages in seconds, where pip would download one release after another.
.venv-floors/.package: setup.py
	$(FLOOR_PYTHON) -m venv --clear .venv-floors
	.venv-floors/bin/python -m pip install --quiet uv
	grep -oE '[A-Za-z][A-Za-z0-9._-]*>=[0-9.]+' setup.py | sed 's/>=/==/' >.venv-floors/floors.txt
	echo 'pyarrow<26' >>.venv-floors/floors.txt  # For datasets. Later ones need NumPy 2, and do not say so.
	.venv-floors/bin/uv pip install --quiet --python .venv-floors --constraint .venv-floors/floors.txt --editable ".[dev]"
	touch $@

floors-test: .venv-floors/.package
	.venv-floors/bin/python -m pytest --numprocesses 2 --dist worksteal --quiet -m "not slow"

wheel-test:
	PYTHON=$(PYTHON) bash .ci/install-test wheel

lint: .venv/.dev
	$(BIN)/ruff check .

check-codestyle: .venv/.dev
	$(BIN)/ruff check --select I .
	$(BIN)/ruff format --check .

format: .venv/.dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

type: .venv/.dev
	$(BIN)/mypy

doc: .venv/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --keep-going docs docs/_build/html

commit-checks: format type lint

# Only the benchmarks need these envs, and PC-Gym brings JAX.
.venv-engines/.package: setup.py constraints.txt
	$(PYTHON) -m venv .venv-engines
	.venv-engines/bin/python $(INSTALL) torch
	.venv-engines/bin/python $(INSTALL) pcgym jsbgym mobile-env --editable ".[dev]"
	.venv-engines/bin/python $(INSTALL) target-gym sbx-rl
	touch $@

.venv-trl/.package: setup.py constraints.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python $(INSTALL) torch
	.venv-trl/bin/python $(INSTALL) trl --editable ".[zoo,text]"
	touch $@

bench: slow-test .venv-peers/.package .venv-engines/.package .venv-trl/.package
	rm -rf runs/bench
	MUJOCO_GL=disable .venv-engines/bin/python -m benchmarks.few_steps
	MUJOCO_GL=disable .venv-engines/bin/python -m benchmarks.controllers
	$(BIN)/python -m benchmarks.classic_control
	$(BIN)/python -m benchmarks.planning
	$(BIN)/python -m benchmarks.workers
	.venv-peers/bin/python -m benchmarks.many_envs
	.venv-peers/bin/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.intervals
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.export
	$(BIN)/python -m benchmarks.box2d_error
	$(BIN)/python -m benchmarks.success
	$(BIN)/python -m benchmarks.text
	.venv-trl/bin/python -m benchmarks.trl_peer

results: .venv-engines/.package
	.venv-engines/bin/python -m benchmarks.plants
	MUJOCO_GL=disable .venv-engines/bin/python -m benchmarks.results

clean:
	rm -rf build dist docs/_build runs/results
