# Any Python 3 with venv. It only installs uv, which provides the version in .python-version.
PYTHON ?= python3
UV := .venv-uv/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python $(BIN)/python

.PHONY: demo lint test test-long bench bench-long
.DEFAULT_GOAL := demo

# Runs outside the checkout, where pyenv's python3 would fail if it lacked that version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet --upgrade uv

$(BIN)/.created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	@touch $@

$(BIN)/.installed: pyproject.toml $(BIN)/.created | $(UV)
	$(INSTALL) --editable '.[video]'
	@touch $@

$(BIN)/.test-installed: $(BIN)/.installed | $(UV)
	$(INSTALL) --editable '.[test]'
	@touch $@

# Only a few files of torchreid and FastReID are used, so their dependencies are left out.
# So are those of trackers, which would add a second OpenCV.
# Ultralytics 8.4.277 and later ignore an exported re-ID model, so an earlier release is tested too.
$(BIN)/.peers: $(BIN)/.test-installed | $(UV)
	$(INSTALL) torch==2.16.0 transformers faiss-cpu cython setuptools supervision==0.34.5
	$(INSTALL) --no-deps torchreid==0.2.5 fastreid==1.4.0 trackers==2.6.1
	$(INSTALL) --no-deps --target .venv/peers \
		timm==1.1.0 yacs==0.1.8 boxmot==25.0.0 ultralytics==8.4.279 openvino==2026.5.1
	$(INSTALL) --no-deps --target .venv/peers/ultralytics-reid 'ultralytics<8.4.277'
	@touch $@

FOOTAGE := runs/footage
$(FOOTAGE)/zones.json: | $(BIN)/.installed
	$(BIN)/python -c "from cefl_jax.video import synthetic; synthetic.write('$(FOOTAGE)/tuesday', day=1); \
		synthetic.write('$(FOOTAGE)')"
	echo '{"cameras": {"gate": {"zones": {"pillar": [[90, 120], [230, 120], [230, 192], [90, 192]]}}}}' \
		> $@

DEMO_LOG := runs/demo.log
LOG_OUTPUT := >> $(DEMO_LOG) 2>&1 || { tail -n 30 $(DEMO_LOG); exit 1; }
demo: $(BIN)/.installed $(FOOTAGE)/zones.json
	@echo "Four demos on generated people, with their full output in $(DEMO_LOG)" | tee $(DEMO_LOG)
	@echo "1. Adapting a model without labels"
	@$(BIN)/python launch.py --config configs/cefl_demo.py $(LOG_OUTPUT)
	@grep -E '^(Before|After|Report:) ' $(DEMO_LOG)
	@echo "2. Tracking two cameras"
	@$(BIN)/cefl track $(FOOTAGE)/gate.mp4 $(FOOTAGE)/hall.mp4 --out runs/monday --render \
		--detections $(FOOTAGE)/gate.txt $(FOOTAGE)/hall.txt --model runs/cefl_demo/model \
		$(LOG_OUTPUT)
	@tail -n 4 $(DEMO_LOG)
	@echo "3. A second day, with the first day's IDs for returning people, and a zone"
	@$(BIN)/cefl track $(FOOTAGE)/tuesday/gate.mp4 --detections $(FOOTAGE)/tuesday/gate.txt \
		--model runs/cefl_demo/model --known runs/monday --out runs/tuesday $(LOG_OUTPUT)
	@tail -n 4 $(DEMO_LOG)
	@$(BIN)/cefl zones runs/tuesday --zones $(FOOTAGE)/zones.json
	@echo "4. Recognising gait: rank-1 in percent, for normal, bag, coat and their mean"
	@$(BIN)/python launch.py --config configs/gait_demo.py $(LOG_OUTPUT)
	@grep -m 2 -E '^(Paper, PCA . LDA|Recognizer)  ' $(DEMO_LOG)
	@tail -n 1 $(DEMO_LOG)

lint: $(BIN)/.test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-long: $(BIN)/.peers
	$(BIN)/pytest -m long

bench: $(BIN)/.peers
	$(BIN)/python -m benchmarks.speed

DATA ?= data
WEIGHTS ?= models/source
TIMEOUT_FACTOR ?= inf
bench-long: $(BIN)/.peers
	$(BIN)/python -m benchmarks.speed.time_to_accuracy "$(DATA)" "$(WEIGHTS)" \
		--timeout-factor $(TIMEOUT_FACTOR)
