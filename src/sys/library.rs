//! Finding and opening a GPU runtime's shared library.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use super::{fork, logging, signals};

/// Turns the body of an `extern` block into `Functions`, a table in which any entry may be missing.
macro_rules! functions {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $result:ty;)*) => {
        #[allow(non_snake_case, clippy::type_complexity)]
        pub struct Functions {
            $(pub $name: Option<unsafe extern "C" fn($($argument: $type),*) -> $result>,)*
        }

        impl Functions {
            pub fn of(library: &crate::sys::library::Library) -> Self {
                // SAFETY: each entry has the signature that the vendor's header gives to its name.
                unsafe { Self { $($name: library.function(stringify!($name)),)* } }
            }
        }
    };
}
pub(crate) use functions;

/// A library that stays loaded for good: GPU runtimes own threads and cannot be unloaded.
pub struct Library {
    handle: unix::Library,
    path: PathBuf,
}

impl Library {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// # Safety
    ///
    /// `F` must be the type of a pointer to the function `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.handle.get::<F>(name.as_bytes()) };
        symbol.ok().map(|symbol| *symbol)
    }
}

/// Every version of one library, whatever directory or suffix a wheel has given it.
pub struct Family {
    stem: &'static str,
    /// The loader's count of loads (`dlpi_adds`) when a search last found no member.
    absent_at: AtomicU64,
}

impl Family {
    pub const fn new(stem: &'static str) -> Self {
        Self { stem, absent_at: AtomicU64::new(u64::MAX) }
    }

    /// The path of a member that the process has loaded. Touches no file.
    pub fn loaded_path(&self) -> Option<PathBuf> {
        self.search(1).pop()
    }

    /// The paths of all the members that the process has loaded.
    pub fn loaded_paths(&self) -> Vec<PathBuf> {
        self.search(usize::MAX)
    }

    fn search(&self, wanted: usize) -> Vec<PathBuf> {
        let mut search = Search {
            stem: self.stem,
            loads: self.absent_at.load(Ordering::Relaxed),
            started: false,
            wanted,
            found: Vec::new(),
        };
        // A child forked during the search would find the loader's list locked.
        let _delay = fork::delay();
        // SAFETY: `visit` casts its last argument to a `Search`, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        if search.found.is_empty() {
            self.absent_at.store(search.loads, Ordering::Relaxed);
        }
        search.found
    }

    /// Makes `dlopen` of `stem.so` find the loaded member, where it would find none or another
    /// copy.
    pub fn add_unversioned_name(&self) {
        let (_delay, name) = (fork::delay(), format!("{}.so", self.stem));
        if let Some(Err(error)) =
            self.loaded_path().map(|path| super::soname::add_name(&path, &name))
        {
            logging::debug!("{name} is left to the loader's search: {error}");
        }
    }

    /// The different members that the process has mapped.
    pub fn loaded_copies(&self) -> BTreeSet<PathBuf> {
        let files = super::loaded::loaded_libraries().into_iter();
        files.filter(|path| is_member(self.stem, path)).collect()
    }

    /// Opens the loaded member, or else the first of `candidates` that loads.
    ///
    /// A second copy of a runtime would know nothing of the application's memory, so a loaded
    /// member is never passed over.
    pub fn open(&self, candidates: Vec<PathBuf>) -> Result<Library, String> {
        let (_delay, mut failures) = (fork::delay(), Vec::new());
        for name in self.loaded_path().map_or(candidates, |path| vec![path]) {
            let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
            // SAFETY: the vendors' libraries are made to be loaded at any time.
            match signals::blocked(|| unsafe { unix::Library::open(Some(&name), flags) }) {
                Ok(handle) => {
                    let path = self.loaded_path().unwrap_or(name);
                    return Ok(Library { handle, path });
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        // Of all the failures, one about a broken library is the most informative.
        let absent = format!("{}.so", self.stem);
        let is_absent = |failure: &String| {
            failure.contains(&absent) && failure.contains("cannot open shared object file")
        };
        let broken = failures.into_iter().find(|failure| !is_absent(failure));
        Err(broken.unwrap_or_else(|| format!("{absent} was not found")))
    }
}

struct Search {
    stem: &'static str,
    loads: u64,
    started: bool,
    wanted: usize,
    found: Vec<PathBuf>,
}

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid record, and the `Search` that `search` gave it.
    let (info, search) = unsafe { (&*info, &mut *search.cast::<Search>()) };
    if !search.started && search.loads == info.dlpi_adds {
        return 1;
    }
    (search.started, search.loads) = (true, info.dlpi_adds);
    if info.dlpi_name.is_null() {
        return 0;
    }
    // SAFETY: the name is a C string that the loader keeps while it calls us.
    let name = unsafe { CStr::from_ptr(info.dlpi_name) };
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    if is_member(search.stem, path) {
        search.found.push(path.to_owned());
    }
    (search.found.len() == search.wanted).into()
}

/// Accepts `stem.so`, `stem.so.6` and the `stem-0123abcd.so.6` of a repaired wheel.
fn is_member(stem: &str, path: &Path) -> bool {
    let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    let Some((tag, _)) = name.strip_prefix(stem).and_then(|rest| rest.split_once(".so")) else {
        return false;
    };
    let is_hash = |hash: &str| hash.bytes().all(|digit| digit.is_ascii_hexdigit());
    tag.is_empty() || tag.strip_prefix('-').is_some_and(is_hash)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_with_a_similar_name_is_not_a_member() {
        assert!(is_member("libcuda", Path::new("/usr/lib/libcuda.so.1")));
        assert!(is_member("libhiprtc", Path::new("torch.libs/libhiprtc-1f2e3d4c.so.7")));
        assert!(!is_member("libcuda", Path::new("/usr/lib/libcudart.so.12")));
        assert!(!is_member("libhiprtc", Path::new("libhiprtc-builtins.so.6")));
        assert!(!is_member("libcuda", Path::new("")));
    }

    #[test]
    fn a_loaded_member_wins_over_the_candidates() {
        let library = Family::new("libc").open(vec!["libm.so.6".into()]).unwrap();
        assert!(library.path().ends_with("libc.so.6"));
    }

    #[test]
    fn a_member_is_noticed_once_it_is_loaded() {
        let family = Family::new("libBrokenLocale");
        assert_eq!(family.loaded_path(), None);
        assert_eq!(family.loaded_path(), None);
        let missing = family.open(vec!["libBrokenLocale.so.99".into()]).err();
        assert_eq!(missing.as_deref(), Some("libBrokenLocale.so was not found"));
        family.open(vec!["libBrokenLocale.so.1".into()]).unwrap();
        assert!(family.loaded_path().is_some());
    }
}
