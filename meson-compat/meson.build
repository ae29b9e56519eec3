# Builds the plugin and the program with cargo, for those who build NIXL with Meson.
project('slingrail', 'cpp',
  version: run_command('sed', '-n', '0,/^version = "\\(.*\\)"/s//\\1/p', '../Cargo.toml', check: true).stdout().strip(),
  license: 'Apache-2.0',
  meson_version: '>=0.64',
  default_options: ['buildtype=release', 'cpp_std=c++17', 'warning_level=2'],
)
fs = import('fs')

find_program('cargo')
library_dirs = ['lib', 'lib64', 'lib' / host_machine.cpu_family() + '-linux-gnu']
foreach name : ['rocm_path', 'libfabric_path', 'nixl_path']
  assert(get_option(name) == '' or fs.is_absolute(get_option(name)), name + ' takes an absolute path')
endforeach

rocm_path = get_option('rocm_path') != '' ? get_option('rocm_path') : '/opt/rocm'
found = {}
foreach name, wanted : {
  'rocm': [rocm_path, ['libamdhip64.so.7', 'libamdhip64.so.6']],
  'libfabric': [get_option('libfabric_path'), ['libfabric.so.1']],
  'nixl': [get_option('nixl_path'), ['libnixl.so']],
}
  foreach directory : wanted[0] != '' ? library_dirs : []
    foreach file : wanted[1]
      if name not in found and fs.is_file(wanted[0] / directory / file)
        found += {name: wanted[0] / directory}
      endif
    endforeach
  endforeach
endforeach
foreach name : ['libfabric', 'nixl']
  path = get_option(name + '_path')
  assert(path == '' or name in found,
    f'@name@_path takes a prefix, and @path@ has no library of @name@ in ' + ', '.join(library_dirs))
endforeach

# libfabric, ROCm and CUDA are loaded at run time, so their paths only say where to look.
runpath = 'libfabric' in found ? [found['libfabric']] : []
use_rocm = get_option('use_rocm').require('rocm' in found,
  error_message: f'@rocm_path@ has no HIP of ROCm 6 or 7; set rocm_path').allowed()
if use_rocm
  runpath += found['rocm']
elif get_option('use_rocm').auto() and get_option('rocm_path') != ''
  warning(f'@rocm_path@ has no HIP of ROCm 6 or 7, so rocm_path is ignored')
endif

built = custom_target('cargo',
  output: ['libplugin_SLINGRAIL.so', 'slingrail'],
  command: [
    find_program('build-with-cargo'),
    get_option('buildtype') == 'debug' ? 'dev' : 'release',
    ':'.join(runpath),
    '@OUTDIR@',
  ],
  build_always_stale: true,
  console: true,
  install: true,
  install_dir: [found.get('nixl', get_option('libdir')) / 'plugins', get_option('bindir')],
)

# NIXL's headers: those of nixl_path, or those of a NIXL source tree that has us as a subproject.
nixl_includes = []
installed = get_option('nixl_path') / 'include'
sources = meson.global_source_root() / 'src'
if 'nixl' in found and fs.is_file(installed / 'backend/backend_plugin.h')
  nixl_includes = [installed, installed / 'utils']
elif fs.is_file(sources / 'api/cpp/backend/backend_plugin.h')
  nixl_includes = [sources / 'api/cpp', sources / 'utils', sources / 'core/telemetry']
endif
if nixl_includes.length() > 0
  flags = ['-fno-access-control', '-Wno-invalid-offsetof']
  foreach directory : nixl_includes
    flags += ['-isystem', directory]
  endforeach
  static_library('layout-check', 'layout_check.cpp',
    include_directories: 'no-abseil',
    cpp_args: flags,
    override_options: ['optimization=2', 'cpp_std=c++20', 'b_lto=false', 'b_sanitize=none'],
  )
endif

plugin_test = executable('plugin-test', 'plugin_test.cpp',
  dependencies: dependency('dl'),
  build_by_default: false,
)
test('the plugin moves memory', plugin_test, args: built[0])
test('the program starts', find_program('env'), args: [built[1].full_path(), '--version'], depends: built)

summary({
  'Plugin directory': found.get('nixl', get_option('prefix') / get_option('libdir')) / 'plugins',
  'Searched at run time': runpath.length() > 0 ? ':'.join(runpath) : 'only the usual places',
  'Layouts checked against': nixl_includes.get(0, 'nothing: no headers of NIXL were found'),
})
