# Builds the null provider, for measuring a client's own cost per operation:
#   make -C tests/sim/null OUT=DIR [LIBFABRIC=PREFIX]
#   FI_PROVIDER_PATH=DIR FI_PROVIDER=null COMMAND
# Build it against the libfabric that will load it.

OUT ?= ../../../target/sim-null
LIBFABRIC ?= /usr
FLAGS = -std=c++20 -O2 -g1 -Wall -Wextra -Werror -pthread -fPIC -fvisibility=hidden \
  $(if $(filter-out /usr,$(LIBFABRIC)),-isystem $(LIBFABRIC)/include -L$(LIBFABRIC)/lib)

$(OUT)/libnull-fi.so: null.cpp
	mkdir -p $(@D)
	$(CXX) $(FLAGS) -shared -Wl,-z,nodelete,-z,defs -o $@ $< -lfabric
