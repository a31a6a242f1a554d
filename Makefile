PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test faults lint clean

demo: .venv/product
	$(BIN)/servedby demo

# More workers than cores, because most tests wait on other processes.
test: .venv/development
	$(BIN)/pytest -n 4 --dist worksteal

# The long forms: 50 kills and a 15-minute soak.
faults: .venv/development
	SERVEDBY_LONG_FAULTS=1 $(BIN)/pytest --capture=no tests/e2e

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/product
