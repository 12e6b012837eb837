PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench proto

demo: .venv/installed
	$(BIN)/python examples/digits.py

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m fastev bench

# This protoc is the last that does not stamp its output with a least runtime version.
proto: .venv/installed
	$(BIN)/uv run --no-project --isolated --python $(BIN)/python \
		--with grpcio-tools==1.62.3 --with 'setuptools<80' \
		python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. proto/fastev/_proto/*.proto

.venv/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@
