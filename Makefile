PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test faults recipes lint clean

demo: .venv/product
	$(BIN)/servedby demo

# More workers than cores, because most tests wait on other processes.
test: .venv/development
	$(BIN)/pytest -n 4 --dist worksteal

# The long forms: 50 kills and a 15-minute soak.
faults: .venv/development
	SERVEDBY_LONG_FAULTS=1 $(BIN)/pytest --capture=no tests/e2e

# The gateway recipe, against the real LiteLLM.
recipes: .venv/development .venv/litellm/installed
	LITELLM_PYTHON=.venv/litellm/bin/python $(BIN)/pytest tests/recipes/check_litellm.py

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv

# pip comes last in a new environment, so one that failed half-way is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Needs Python 3.11 or later. Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.12")'
	$(PYTHON) -m venv --clear .venv

.venv/litellm/installed: | $(BIN)/pip
	$(PYTHON) -m venv --clear .venv/litellm
	.venv/litellm/bin/python -m pip install --quiet litellm==1.115.1
	touch $@

.venv/product: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/development: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/product
