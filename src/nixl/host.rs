//! Facts about the NIXL that loads the plugin: our backend name in it, and its release.

use std::ffi::{CStr, CString};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use elf::ElfStream;
use elf::endian::AnyEndian;
use elf::symbol::Symbol;

use crate::sys::{fork, loaded, logging};

/// The oldest and newest releases whose layouts the tests have run against.
const TESTED: [(u32, u32); 2] = [(1, 0), (1, 5)];
/// The symbol of a backend's vtable, and its size in all the tested releases.
const TABLE: &str = "_ZTV17nixlBackendEngine";
const TABLE_BYTES: u64 = 0xe8;

/// `libplugin_NAME.so` is the backend NAME, and `slingrail install --as` makes use of that.
pub(super) fn backend_name() -> &'static CStr {
    static NAME: LazyLock<CString> = LazyLock::new(|| {
        let path = loaded::own_library().unwrap_or_default();
        let name = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_prefix("libplugin_")?.strip_suffix(".so"));
        name.and_then(|name| CString::new(name).ok()).unwrap_or(c"SLINGRAIL".into())
    });
    fork::delayed(|| NAME.as_c_str())
}

/// Refuses a NIXL whose plugin ABI may differ. Its API version has stayed 1 while layouts changed,
/// so this checks the release, and the size of the vtable that NIXL's own plugins were built with.
pub(super) fn check_release() -> Result<(), String> {
    let is_common = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libnixl_common"))
    };
    let libraries = loaded::loaded_libraries();
    let library = libraries.iter().find(|path| is_common(path)).cloned();
    let release = library.as_ref().and_then(|path| release_in(&fs::read(path).ok()?));
    let folders = [
        library.map(|path| path.with_file_name("plugins")),
        loaded::own_library().map(|path| path.with_file_name("")),
    ];
    let plugins = folders.iter().flatten().flat_map(fs::read_dir).flatten().flatten();
    // A build can have its plugins linked in, or loaded from elsewhere.
    let files = plugins.map(|plugin| plugin.path()).chain(libraries);
    let sizes: Vec<_> = files.filter_map(|file| Some((table_bytes(&file)?, file))).collect();

    let [oldest, newest] = TESTED;
    let name = |(major, minor)| format!("NIXL {major}.{minor}");
    let (this, cure) = (
        release.map_or("a NIXL".into(), name),
        format!("use {} to {}.{}, or upgrade slingrail", name(oldest), newest.0, newest.1),
    );
    let is_newer = release > Some(newest);
    if release.is_some_and(|release| release < oldest) {
        Err(format!("this is {this}, whose plugin interface differs; {cure}"))
    } else if let Some((size, plugin)) = sizes.iter().find(|(size, _)| *size != TABLE_BYTES) {
        Err(format!(
            "this is {this} with a plugin interface that slingrail does not know: in {plugin:?} its \
             table has {size} bytes, not {TABLE_BYTES}; {cure}"
        ))
    } else if is_newer && sizes.is_empty() {
        Err(format!(
            "this is {this}, and it has no plugin of its own that would show its interface; {cure}"
        ))
    } else {
        if is_newer {
            logging::warn!(
                "this is {this}, and slingrail was tested up to {}; its plugin interface looks the same",
                name(newest)
            );
        }
        Ok(())
    }
}

fn table_bytes(plugin: &Path) -> Option<u64> {
    let name = plugin.file_name()?.to_str()?;
    name.strip_prefix("libplugin_").or(name.strip_prefix("libnixl"))?;
    let mut file = ElfStream::<AnyEndian, _>::open_stream(fs::File::open(plugin).ok()?).ok()?;
    let (symbols, names) = file.dynamic_symbol_table().ok()??;
    let is_table =
        |symbol: &Symbol| names.get(symbol.st_name as usize).is_ok_and(|name| name == TABLE);
    symbols.iter().find(is_table).map(|symbol| symbol.st_size).filter(|&size| size > 0)
}

/// NIXL exports no version function, but its common library holds the release as a string of its own.
fn release_in(library: &[u8]) -> Option<(u32, u32)> {
    library.split(|&byte| byte == 0).filter(|text| (5..12).contains(&text.len())).find_map(|text| {
        let numbers: Vec<u32> = str::from_utf8(text)
            .ok()?
            .split('.')
            .map(|number| number.parse().ok())
            .collect::<Option<_>>()?;
        (numbers.len() == 3).then(|| (numbers[0], numbers[1]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_string_of_three_numbers_is_a_release() {
        assert_eq!(release_in(b"GLIBC_2.3.4\x00127.0.0.1\x001.2\x001.12.0\x00"), Some((1, 12)));
        assert_eq!(release_in(b"libnixl.so.1.2.3\x00"), None);
    }
}
