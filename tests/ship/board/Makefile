# Builds, into OUT, what lets PYTHON run on Debian's VART. tests/ship/vart_board.py calls this, and keeps the result.
CXXFLAGS = -std=c++17 -shared -fPIC -w -Iinclude
PYTHON_INCLUDE = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_paths()["include"])')

all: $(OUT)/device.so $(OUT)/vart_binding.so

$(OUT)/device.so: device.cpp
	$(CXX) $(CXXFLAGS) $< -o $@.part -lvart-buffer-object -lvart-dpu-controller && mv $@.part $@

$(OUT)/vart_binding.so: binding.cpp
	$(CXX) $(CXXFLAGS) -I$(PYTHON_INCLUDE) $< -o $@.part -lvart-runner -lxir && mv $@.part $@
