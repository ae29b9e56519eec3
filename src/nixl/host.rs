//! What can be learnt of the NIXL that loads us: the name that it knows us by, and its release.

use std::ffi::{CStr, CString};
use std::path::Path;
use std::sync::LazyLock;

use crate::sys::loaded;

/// The oldest and newest releases whose layouts the tests have run against.
const TESTED: [(u32, u32); 2] = [(1, 0), (1, 5)];

/// `libplugin_NAME.so` is the backend NAME, and `slingrail install --as` makes use of that.
pub(super) fn backend_name() -> &'static CStr {
    static NAME: LazyLock<CString> = LazyLock::new(|| {
        let path = loaded::own_library().unwrap_or_default();
        let name = path
            .file_name()
            .and_then(|name| name.to_str()?.strip_prefix("libplugin_")?.strip_suffix(".so"));
        name.and_then(|name| CString::new(name).ok()).unwrap_or(c"SLINGRAIL".into())
    });
    &NAME
}

/// The API version has stayed 1 while layouts changed, so the release is all that there is to go by.
/// Gives the reason if it is known not to work.
pub(super) fn check_release() -> Result<(), String> {
    let is_common = |path: &Path| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libnixl_common"))
    };
    let library = loaded::loaded_libraries().into_iter().find(|path| is_common(path));
    let [oldest, newest] = TESTED;
    match library.and_then(|path| release_in(&std::fs::read(path).ok()?)) {
        Some((major, minor)) if (major, minor) < oldest => {
            return Err(format!(
                "this is NIXL {major}.{minor}, whose plugin interface differs; use NIXL {}.{} or newer",
                oldest.0, oldest.1
            ));
        }
        Some((major, minor)) if (major, minor) > newest => tracing::warn!(
            "this is NIXL {major}.{minor}, and slingrail was tested up to {}.{}; if the process crashes, NIXL's plugin interface \
             has changed, and slingrail needs an upgrade",
            newest.0,
            newest.1
        ),
        release => tracing::debug!("NIXL's release is {release:?}"),
    }
    Ok(())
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
