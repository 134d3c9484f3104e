# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY := 1
export OPGRAFT_CACHE := $(CURDIR)/build/cache
# Compiling every dependency's bytecode takes minutes, so Python does it on first import.
unexport PYTHONDONTWRITEBYTECODE
PIP := .venv/bin/python -m pip install --no-compile
INSTALL := $(PIP) -q
PROGRESS := .venv/bin/python .ci/progress
# Two workers, whose idle threads must not spin against each other.
PYTEST := OMP_WAIT_POLICY=PASSIVE .venv/bin/python -m pytest -q -n 2 --dist loadfile
# The `gpu` suite has processes of its own, as the simulator is loaded before anything else.
PYTEST_ON_GPU := OMP_NUM_THREADS=1 .venv/bin/python -m tests.on_gpu -q -n 2 --dist worksteal
# mmdet refuses the mmcv of the other tests.
WITH_OPENMMLAB := OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/openmmlab .venv/bin/python
PYTEST_WITH_MMDET := $(WITH_OPENMMLAB) -m pytest -q -n 2 --dist worksteal tests/detectors/test_mmdet.py
# ARGS may choose no test in one of the suites, for which pytest exits with 5.
OR_NONE_CHOSEN := $(if $(ARGS),|| test $$? = 5)

# A development build covers an H100 and this machine's GPU, with PTX for the simulator.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -m1 -E '^[0-9]+\.[0-9]+$$' | tr -d .)
ARCHITECTURES ?= 75-virtual;90$(if $(filter-out 90,$(GPU)),;$(GPU)-real)
NATIVE := CMakeLists.txt $(shell find cmake kernels onnx_ops plugins -type f -not -name '*.pyc')
FORMATTED := $(shell find examples export kernels onnx_ops plugins tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: setup demo test test-gpu test-all test-versions bench bench-serving models lint format docs wheel

setup: .venv/built

# Dependencies come first and alone, because nvcc is one of them. TensorRT 10's lean library is
# there to test the plugins against both major versions. mmengine's yapf writes a cache when it is
# first imported, which one test worker would read while the other writes it. CUTLASS has the
# headers of CuTe, which the simulator's matrix instructions are compared with.
.venv/dependencies: pyproject.toml
	@test -x .venv/bin/python || $(PYTHON) -m venv .venv
	@$(PROGRESS) 'Installing packages into .venv' \
		$(PIP) -e '.[dev,$(if $(GPU),gpu,cpu)]' --config-settings=wheel.cmake=false
	@$(PROGRESS) 'Installing TensorRT 10' $(PIP) --no-deps --upgrade --target .venv/tensorrt-10 \
		'tensorrt-lean-cu13-libs==10.16.1.11' 'tensorrt-lean-cu13-bindings==10.16.1.11'
	@$(PROGRESS) 'Installing mmcv' $(PIP) --no-deps 'mmcv-lite==2.2.*' mmengine 'nvidia-cutlass==4.2.*'
	@.venv/bin/python -c 'import yapf'
	@$(if $(GPU),$(PROGRESS) 'Installing TensorRT' $(PIP) 'tensorrt>=10.3$(shell echo ,)<12' \
		|| echo "Going on without TensorRT.")
	@touch $@

.venv/built: .venv/dependencies $(NATIVE)
	@$(PROGRESS) 'Compiling the kernels' \
		$(PIP) -v --no-build-isolation --no-deps -e . --config-settings=build-dir=build/dev \
		--config-settings='cmake.define.OPGRAFT_CUDA_ARCHITECTURES=$(ARCHITECTURES)' \
		--config-settings=cmake.define.OPGRAFT_REQUIRE_CUDA=ON \
		--config-settings=cmake.define.OPGRAFT_TESTS=ON \
		--config-settings=cmake.define.OPGRAFT_WERROR=$(if $(CI),ON,OFF)
	@touch $@

# The real tritonserver, for the tests. Its Python backend returns empty tensors with numpy 2, and
# numpy 1.26 has wheels up to Python 3.12.
.venv/tritonserver: | .venv/dependencies
	$(INSTALL) --no-deps --target $@ \
		'nvidia-pytriton==0.7.0; python_version < "3.13"' 'numpy==1.26.4; python_version < "3.13"'

# The OpenMMLab libraries, with the mmcv that they accept. Their tests run in processes of their own.
.venv/openmmlab: .venv/dependencies
	$(INSTALL) --no-deps --upgrade --target $@ 'mmcv-lite==2.1.0' 'mmdet==3.3.0' 'mmrotate==1.0.0rc1' \
		'mmsegmentation==1.2.2' 'mmaction2==1.2.0' e2cnn einops \
		ftfy prettytable wcwidth scikit-learn cloudpickle joblib narwhals threadpoolctl \
		'importlib-metadata<9' pycocotools six terminaltables zipp
	touch $@

# For the backbones of a few families. Beside transformers 5 it breaks a plain import of mmdet.
.venv/mmpretrain: .venv/dependencies
	$(INSTALL) --no-deps --upgrade --target $@ 'mmpretrain==1.2.0' markdown mat4py model-index ordered-set
	touch $@

# For the simulator: ONNX Runtime's GPU build, which cannot be installed beside its CPU build.
# It looks for NVIDIA's libraries in a folder next to its own.
.venv/simulator: .venv/dependencies
	$(INSTALL) --no-deps --upgrade --target .venv/onnxruntime-gpu 'onnxruntime-gpu>=1.27'
	cd .venv/onnxruntime-gpu && ln -sfn ../lib/python3*/site-packages/nvidia nvidia
	touch $@

demo: setup
	@.venv/bin/python examples/detect.py --folder build/demo
	@echo
	@.venv/bin/python examples/video_demo.py build/demo

test: setup .venv/tritonserver .venv/simulator .venv/openmmlab
	$(PYTEST) -m 'not gpu and not slow' --hypothesis-profile quick $(ARGS) $(OR_NONE_CHOSEN)
	$(PYTEST_WITH_MMDET) -m 'not slow' $(ARGS) $(OR_NONE_CHOSEN)
	$(PYTEST_ON_GPU) -m 'gpu and not slow' --hypothesis-profile quick $(ARGS) $(OR_NONE_CHOSEN)

test-gpu: setup .venv/tritonserver .venv/simulator
	$(PYTEST_ON_GPU) $(ARGS)

test-all: setup .venv/tritonserver .venv/simulator .venv/openmmlab
	$(PYTEST) -m 'not gpu' $(ARGS) $(OR_NONE_CHOSEN)
	$(PYTEST_WITH_MMDET) $(ARGS) $(OR_NONE_CHOSEN)
	$(PYTEST_ON_GPU) $(ARGS) $(OR_NONE_CHOSEN)

test-versions: setup
	.ci/versions $(ARGS)

bench: setup
	.venv/bin/python -m benchmarks $(ARGS)

bench-serving: setup .venv/tritonserver
	.venv/bin/python -m benchmarks.serving $(ARGS)

models: setup .venv/openmmlab .venv/mmpretrain
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/openmmlab:$(CURDIR)/.venv/mmpretrain \
		.venv/bin/python -m benchmarks.families $(ARGS)

lint: .venv/dependencies
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	@.venv/bin/clang-format --dry-run --Werror $(FORMATTED)
	.venv/bin/mypy

format: .venv/dependencies
	.venv/bin/ruff format .
	.venv/bin/ruff check --fix .
	@.venv/bin/clang-format -i $(FORMATTED)

docs: setup
	.venv/bin/python docs/generate_nodes.py > docs/nodes.md
	.venv/bin/python docs/generate_api.py > docs/api.md

wheel: .venv/dependencies
	.ci/wheel $(ARGS)
