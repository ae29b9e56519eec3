//! Finds installations of NIXL, and so the directories where they look for plugins.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const USUAL_PREFIXES: [&str; 4] =
    ["/opt/nvidia/nvda_nixl", "/usr/local/nixl", "/usr/local", "/usr"];
const PRINT_PYTHON_PATH: &str =
    r"import os, sys; sys.stdout.buffer.write(b'\0'.join(map(os.fsencode, [''] + sys.path)))";

/// One copy of NIXL's libraries.
pub struct Installation {
    /// A wheel's package name, such as `nixl_cu12`, or `nixl` for a prefix.
    pub name: String,
    /// The directory that holds `libnixl.so`, free of links.
    pub library_dir: PathBuf,
}

impl Installation {
    /// Where this NIXL looks for plugins unless `NIXL_PLUGIN_DIR` is set.
    pub fn plugin_dir(&self) -> PathBuf {
        self.library_dir.join("plugins")
    }

    fn at(directory: &Path) -> Option<Self> {
        let library_dir =
            directory.canonicalize().ok().filter(|dir| dir.join("libnixl.so").is_file())?;
        Some(Self { name: wheel_name(&library_dir).unwrap_or("nixl").to_owned(), library_dir })
    }
}

/// The file from which NIXL loads `backend`.
pub fn plugin_file_name(backend: &str) -> String {
    format!("libplugin_{backend}.so")
}

/// The installations that this user's programs would load.
///
/// The first of these that has any decides: the Python beside this program, that of the active
/// virtual environment, that on `PATH`, `LD_LIBRARY_PATH`, and the usual prefixes.
pub fn find() -> Vec<Installation> {
    let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let in_wheels = pythons().map(|python| wheels_of(&python));
    let on_library_path =
        env::split_paths(&library_path).map(|directory| installations([directory]));
    let in_prefixes =
        USUAL_PREFIXES.iter().map(|prefix| installations(library_dirs(prefix.as_ref())));
    in_wheels
        .chain(on_library_path)
        .chain(in_prefixes)
        .find(|found| !found.is_empty())
        .unwrap_or_default()
}

fn pythons() -> impl Iterator<Item = PathBuf> {
    let beside = env::current_exe().ok().map(|program| program.with_file_name("python3"));
    let active = env::var_os("VIRTUAL_ENV").map(|root| Path::new(&root).join("bin/python3"));
    [beside, active, Some("python3".into())].into_iter().flatten()
}

/// The Python whose wheels [`find`] gives, if it gives any.
pub fn python() -> Option<PathBuf> {
    pythons().find(|python| !wheels_of(python).is_empty())
}

/// The installations in a prefix, a Python environment, or a package, library or plugin directory.
pub fn find_in(path: &Path) -> Vec<Installation> {
    let mut candidates = vec![path.to_owned()];
    if path.ends_with("plugins") {
        candidates.push(path.join(".."));
    }
    candidates.extend(wheel_dirs(path));
    for library_dir in library_dirs(path) {
        for python in
            children(&library_dir).into_iter().filter(|child| name(child).starts_with("python"))
        {
            candidates.extend(wheel_dirs(&python.join("site-packages")));
            candidates.extend(wheel_dirs(&python.join("dist-packages")));
        }
        candidates.push(library_dir);
    }
    installations(candidates)
}

/// Asks Python for its path only, because importing NIXL would load torch.
fn wheels_of(python: &Path) -> Vec<Installation> {
    let Ok(answer) =
        Command::new(python).args(["-c", PRINT_PYTHON_PATH]).stdin(Stdio::null()).output()
    else {
        return Vec::new();
    };
    // Whatever a site's start-up files print comes before the first separator.
    let path = answer.stdout.split(|&byte| byte == 0).skip(1);
    let mut found =
        installations(path.flat_map(|entry| wheel_dirs(OsStr::from_bytes(entry).as_ref())));
    // Python imports only the first package of a name.
    let mut names = HashSet::new();
    found.retain(|installation| names.insert(installation.name.clone()));
    found
}

fn installations(directories: impl IntoIterator<Item = PathBuf>) -> Vec<Installation> {
    let mut seen = HashSet::new();
    let found = directories.into_iter().filter_map(|directory| Installation::at(&directory));
    found.filter(|installation| seen.insert(installation.library_dir.clone())).collect()
}

fn library_dirs(prefix: &Path) -> [PathBuf; 3] {
    ["lib", "lib64", &format!("lib/{}-linux-gnu", env::consts::ARCH)]
        .map(|directory| prefix.join(directory))
}

fn wheel_dirs(packages: &Path) -> Vec<PathBuf> {
    children(packages).into_iter().filter(|child| wheel_name(child).is_some()).collect()
}

/// A wheel keeps its libraries in a directory like `.nixl_cu12.mesonpy.libs`.
fn wheel_name(directory: &Path) -> Option<&str> {
    name(directory).strip_prefix('.')?.strip_suffix(".mesonpy.libs")
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

fn children(directory: &Path) -> Vec<PathBuf> {
    let mut children: Vec<_> =
        fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    children.sort();
    children
}
