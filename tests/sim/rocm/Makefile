# Builds the simulated ROCm into $(OUT). scripts/with-sim runs this; HSA_INCLUDE holds hsa/hsa.h.
# $(OUT)/5, 6 and 7 each have the libraries of that release, under its names. 6-versioned and
# its like lack the bare names, as PyTorch's wheels do.

FLAGS = -std=c++20 -O1 -g1 -Wall -Wextra -Werror -fPIC -pthread -I. -isystem $(HSA_INCLUDE)
# Threads and exit handlers outlive a client's dlclose, so the libraries stay loaded.
LINK = $(CXX) -shared -pthread -Wl,-z,nodelete,-z,defs,-rpath,'$$ORIGIN',-rpath,'$$ORIGIN/..' -o $@ -Wl,-soname,$(@F)

all: $(foreach version,5 6 7,$(OUT)/$(version)/libamdhip64.so.$(version) $(OUT)/$(version)/libhiprtc.so.$(version))

# One translation unit a library: the standard headers cost more than the sources.
$(OUT)/%.o:
	printf '#include "%s"\n' $(sort $(wildcard $*/*.cpp)) | $(CXX) $(FLAGS) -c -o $@ -x c++ -

$(OUT)/libsimrocm.so: $(OUT)/core.o
	$(LINK) $^

$(OUT)/libhsa-runtime64.so.1: $(OUT)/hsa.o $(OUT)/libsimrocm.so
	$(LINK) $^

# Like the real one, HIP loads HSA.
define release
$(OUT)/$1/libamdhip64.so.$1: $(OUT)/hip.o $(OUT)/libsimrocm.so $(OUT)/libhsa-runtime64.so.1
	mkdir -p $$(@D)
	$$(LINK) -Wl,--no-as-needed $$^ $(if $(filter 7,$1),,-Xlinker --version-script=hip/before-7.map)
	mkdir -p $$(@D)-versioned
	ln -s $$(@F) $$(@D)/libamdhip64.so
	ln -s ../$1/$$(@F) ../$1/libhiprtc.so.$1 ../libhsa-runtime64.so.1 $$(@D)-versioned/
	ln -s ../libhsa-runtime64.so.1 $$(@D)/libhsa-runtime64.so.1
	ln -s ../libhsa-runtime64.so.1 $$(@D)/libhsa-runtime64.so

$(OUT)/$1/libhiprtc.so.$1: $(OUT)/rtc.o $(OUT)/libsimrocm.so
	mkdir -p $$(@D)
	$$(LINK) $$^
	ln -s $$(@F) $$(@D)/libhiprtc.so
endef
$(foreach version,5 6 7,$(eval $(call release,$(version))))

.INTERMEDIATE: $(addprefix $(OUT)/,core.o hip.o hsa.o rtc.o)
