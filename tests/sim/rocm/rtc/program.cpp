// hiprtc's entry points.
#include <dlfcn.h>

#include <algorithm>

#include "core/calls.h"
#include "core/machine.h"
#include "rtc/api.h"
#include "rtc/compiler.h"

using namespace sim;

struct _hiprtcProgram {
  std::string source;
  rtc::Compilation compilation = {};
};

namespace {

template <class Body> hiprtcResult call(const char *function, bool inputs_are_given, Body body) {
  counter(function)++;
  if (auto error = injected_failure(function)) return hiprtcResult(*error);
  return inputs_are_given ? body() : HIPRTC_ERROR_INVALID_INPUT;
}

hiprtcResult give_size(const std::string &text, size_t *size) {
  *size = text.size();
  return HIPRTC_SUCCESS;
}

// No NUL follows, not even after the log.
hiprtcResult give_bytes(const std::string &text, char *out) {
  text.copy(out, text.size());
  return HIPRTC_SUCCESS;
}

} // namespace

const char *hiprtcGetErrorString(hiprtcResult result) {
  switch (result) {
  case HIPRTC_SUCCESS: return "HIPRTC_SUCCESS";
  case HIPRTC_ERROR_INVALID_INPUT: return "HIPRTC_ERROR_INVALID_INPUT";
  case HIPRTC_ERROR_INVALID_PROGRAM: return "HIPRTC_ERROR_INVALID_PROGRAM";
  case HIPRTC_ERROR_COMPILATION: return "HIPRTC_ERROR_COMPILATION";
  }
  return "Invalid HIPRTC error code";
}

hiprtcResult hiprtcCreateProgram(hiprtcProgram *program, const char *source, const char *, int header_count, const char **, const char **) {
  return call(__func__, program && source, [&] {
    if (header_count != 0) fault("hiprtcCreateProgram: headers are not simulated");
    *program = new _hiprtcProgram{source};
    counter("live_programs")++;
    return HIPRTC_SUCCESS;
  });
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram *program) {
  return call(__func__, program && *program, [&] {
    delete *program;
    counter("live_programs")--;
    return HIPRTC_SUCCESS;
  });
}

// Options other than macro definitions concern the GPU's compiler, and are ignored.
hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int option_count, const char **options) {
  return call(__func__, program && (options || option_count == 0), [&] {
    std::vector<std::string> macro_options;
    for (int index = 0; index < option_count; index++)
      if (std::string_view(options[index]).starts_with("-D")) macro_options.push_back(options[index]);
    auto names_target = [](std::string_view option) { return option.starts_with("--offload-arch="); };
    if (machine().version == 6 && std::none_of(options, options + option_count, names_target) && !dlopen("libamdhip64.so", RTLD_LAZY)) {
      program->compilation.log = "Please provide architecture for which code is to be generated.";
      return HIPRTC_ERROR_COMPILATION;
    }
    program->compilation = rtc::compile(program->source, macro_options);
    return program->compilation.code_object.empty() ? HIPRTC_ERROR_COMPILATION : HIPRTC_SUCCESS;
  });
}

hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t *size) {
  return call(__func__, program && size, [&] { return give_size(program->compilation.log, size); });
}

hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char *log) {
  return call(__func__, program && log, [&] { return give_bytes(program->compilation.log, log); });
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t *size) {
  return call(__func__, program && size, [&] { return give_size(program->compilation.code_object, size); });
}

hiprtcResult hiprtcGetCode(hiprtcProgram program, char *code) {
  return call(__func__, program && code, [&] { return give_bytes(program->compilation.code_object, code); });
}
