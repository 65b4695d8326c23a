PYTHON ?= python3

.PHONY: demo test install

demo: .venv/.core
	.venv/bin/python gats.py

test: install
	.venv/bin/python -m pytest

install: .venv/.test

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable ".[test]"
	touch $@
