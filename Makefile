PYTHON ?= python3

.PHONY: demo test test-all bench install

DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

# Both students get 50 updates of 4 x 8 rollouts. GATS first trains its teacher, for 50 updates of 24 x 8.
demo: .venv/.core
	.venv/bin/python gats.py --updates 50 --teacher_updates 50 --teacher_tasks_per_update 24 --out $(DEMO)/gats $(ARGS)
	.venv/bin/python -m baselines.grpo --updates 50 --out $(DEMO)/grpo $(ARGS)
	.venv/bin/python -m tools.compare --out $(DEMO)/demo.png \
		--label "GATS: 1,600 rollouts, and 9,600 to train its teacher" $(DEMO)/gats \
		--label "GRPO: 1,600 rollouts" $(DEMO)/grpo

PYTEST = -m pytest --numprocesses 2 --dist loadfile
VLLM_PYTEST = $(firstword $(wildcard .venv/vllm/bin/python) .venv/bin/python) -m pytest -m vllm
QUICK = not (slow or alfworld or benchmark or browser or hub or vllm or gpu)

test: install
	.venv/bin/python $(PYTEST) -m "$(QUICK)"

# All that `make test` leaves out. vLLM pins its own torch, so it may have an environment of its own.
test-all: install
	.venv/bin/python $(PYTEST) -m "not ($(QUICK)) and not vllm"
	$(VLLM_PYTEST) tests/test_fake_gpu.py & fake=$$!; $(VLLM_PYTEST) tests/test_vllm.py; vllm=$$?; wait $$fake && exit $$vllm

bench: .venv/.alfworld .venv/trl/.installed
	@games=$$(.ci/games) && ALFWORLD_DATA=$$games .venv/bin/python -m bench.speed .venv/trl/bin/python $(ARGS)

install: .venv/.test

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

.venv/.test: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable ".[test]"
	touch $@

.venv/.alfworld: pyproject.toml | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable ".[alfworld]"
	touch $@

# The newest TRL, with our version of torch.
.venv/trl/.installed: .venv/.alfworld
	$(PYTHON) -m venv .venv/trl
	.venv/trl/bin/python -m pip install --quiet --upgrade trl \
		$$(.venv/bin/python -m pip freeze | grep -iE '^(torch|alfworld|textworld|fast.downward.textworld)==' | cut -d+ -f1)
	touch $@
