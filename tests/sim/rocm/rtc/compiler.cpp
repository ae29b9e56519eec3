#include "rtc/compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <sstream>

#include "core/calls.h"
#include "rtc/launch.h"

extern "C" __attribute__((visibility("hidden"))) const char sim_rocm_prelude[];
asm(R"(.pushsection .rodata
sim_rocm_prelude: .incbin "rtc/launch.h"; .incbin "rtc/prelude.h"; .byte 0
.popsection)");

namespace sim::rtc {
namespace {

// Like hiprtc, this offers no standard headers.
constexpr char kCommand[] = "g++ -std=c++17 -O2 -shared -fPIC -nostdinc -fno-builtin -fno-strict-aliasing -fno-exceptions "
                            "-fvisibility=hidden -Wl,-z,defs -fsanitize=kernel-address --param=asan-stack=0 "
                            "--param=asan-globals=0 --param=asan-instrumentation-with-call-threshold=0";

std::string read_file(const std::string &path) {
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  return contents.str();
}

bool write_file(const std::string &path, const std::string &contents) {
  return bool(std::ofstream(path) << contents << std::flush);
}

// A kernel's name is the last word before its parameters.
std::string exports_of(const std::string &source) {
  std::string exports;
  for (size_t at = 0; (at = source.find("__global__", at)) != source.npos; at++) {
    if (source.find("//", source.rfind('\n', at) + 1) < at) continue;
    std::string name;
    for (size_t open = at; (open = source.find('(', open + 1)) != source.npos;) {
      size_t last = source.find_last_not_of(" \t\n", open - 1), first = source.find_last_of(" \t\n)", last) + 1;
      name = source.substr(first, last + 1 - first);
      if (name != "__launch_bounds__") break;
    }
    exports += "\nSIM_EXPORT(" + name + ")";
  }
  return exports + "\n";
}

void run(std::vector<std::string> command, const std::string &log_path) {
  std::vector<char *> arguments;
  for (std::string &word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log_path.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child;
  if (int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ))
    fault("hiprtc cannot run %s: %s", arguments[0], strerror(error));
  posix_spawn_file_actions_destroy(&actions);
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {}
}

Compilation run_compiler(const std::string &text, const std::vector<std::string> &macro_options) {
  std::string directory = std::string(getenv("TMPDIR") ?: "/tmp") + "/sim-rocm-XXXXXX";
  if (!mkdtemp(directory.data())) fault("hiprtc cannot create %s: %s", directory.c_str(), strerror(errno));
  std::string source = directory + "/kernel.cpp", library = directory + "/kernel.so", log = directory + "/log";
  if (!write_file(source, text)) fault("hiprtc cannot write %s", source.c_str());

  std::vector<std::string> command;
  std::istringstream words(kCommand);
  for (std::string word; words >> word;) command.push_back(word);
  command.insert(command.end(), macro_options.begin(), macro_options.end());
  command.insert(command.end(), {"-o", library, source});
  run(command, log);

  Compilation result{read_file(library), read_file(log)};
  for (const std::string &path : {source, library, log, directory}) remove(path.c_str());
  if (ImageHeader header; (header.size = result.code_object.size()))
    result.code_object.insert(0, reinterpret_cast<const char *>(&header), sizeof header);
  return result;
}

// The cache only saves time, so a user who cannot write to it goes without.
void store(const std::string &directory, const std::string &path, const std::string &code_object) {
  mkdir(directory.c_str(), 0777);
  std::string draft = path + ".XXXXXX";
  int descriptor = mkostemp(draft.data(), O_CLOEXEC);
  if (descriptor < 0) return;
  fchmod(descriptor, 0644);
  close(descriptor);
  if (!write_file(draft, code_object) || rename(draft.c_str(), path.c_str()) != 0) remove(draft.c_str());
}

} // namespace

Compilation compile(const std::string &source, const std::vector<std::string> &macro_options) {
  std::string text = sim_rocm_prelude + ("#line 1\n" + source) + exports_of(source);
  const char *cache = getenv("SIM_ROCM_KERNEL_CACHE");
  if (!cache) return run_compiler(text, macro_options);

  std::string key = kCommand + text;
  for (const std::string &option : macro_options) key += '\0' + option;
  std::string path = cache + ("/" + std::to_string(std::hash<std::string>()(key)));
  if (std::string cached = read_file(path); !cached.empty()) return {cached, ""};
  Compilation result = run_compiler(text, macro_options);
  if (!result.code_object.empty()) store(cache, path, result.code_object);
  return result;
}

} // namespace sim::rtc
