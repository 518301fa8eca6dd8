# Builds the stand-in runtime, under each name by which it is looked for. `ci/row` passes the
# stand-in driver as DRIVER, the packages that came with PyTorch as SITE, and a FOLDER to build in.

SOURCES := $(wildcard *.cpp)
LIBRARY := $(FOLDER)/libcuda.so.1
CXXFLAGS := -std=c++20 -O1 -g1 -fPIC -Wall -Wextra -Werror \
    -isystem $(SITE)/nvidia/cu13/include -isystem $(SITE)/triton/backends/nvidia/include

all: $(FOLDER)/libcuda.so $(FOLDER)/libnvidia-ml.so.1

$(FOLDER)/libcuda.so $(FOLDER)/libnvidia-ml.so.1: | $(LIBRARY)
	ln -sf $(notdir $(LIBRARY)) $@

$(LIBRARY): $(SOURCES:%.cpp=$(FOLDER)/%.o)
	g++ -shared -Wl,-soname,$(notdir $@),--no-undefined -o $@ $^ $(DRIVER)

$(FOLDER)/%.o: %.cpp runtime.hpp Makefile
	mkdir -p $(FOLDER)
	g++ $(CXXFLAGS) -c -o $@ $<
