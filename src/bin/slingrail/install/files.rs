//! Places a set of files under a directory, with a record by which to remove exactly those again.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

/// The file that lists the installed paths, relative and NUL-terminated. Temporary files use its
/// name as a prefix.
const RECORD: &str = ".slingrail-install";

pub enum Entry {
    Directory,
    CopyOf(PathBuf),
    LinkTo(PathBuf),
}

/// Entries by relative path. In this order a directory comes before its contents.
pub type Entries = BTreeMap<PathBuf, Entry>;

/// Makes `root` hold `entries`, in place of whatever an earlier call put there.
///
/// Files are replaced by renaming, so that running jobs keep the library that they have mapped.
pub fn place(root: &Path, entries: &Entries) -> io::Result<()> {
    fs::create_dir_all(root)?;
    let earlier = recorded(root)?;
    let current: BTreeSet<_> = entries.keys().cloned().collect();
    // Recording first lets an interrupted installation be undone.
    record(root, earlier.union(&current))?;
    for (path, entry) in entries {
        let path = root.join(path);
        match entry {
            Entry::Directory => {
                // Writing through a link left by an earlier layout would change NIXL's own files.
                if path.is_symlink() {
                    fs::remove_file(&path)?;
                }
                fs::create_dir_all(path)?;
            }
            Entry::LinkTo(target) => replace(&path, |new| symlink(target, new))?,
            Entry::CopyOf(source) => replace(&path, |new| {
                fs::copy(source, new)?;
                fs::set_permissions(new, fs::Permissions::from_mode(0o755))
            })?,
        }
    }
    remove_all(root, &(&earlier - &current))?;
    record(root, current.iter())
}

/// Undoes `place`, and says whether there was anything to undo. Other people's files stay.
pub fn remove(root: &Path) -> io::Result<bool> {
    let paths = recorded(root)?;
    if paths.is_empty() {
        return Ok(false);
    }
    remove_all(root, &paths)?;
    fs::remove_file(root.join(RECORD))?;
    Ok(true)
}

/// What `place` has put under `root`.
pub fn recorded(root: &Path) -> io::Result<BTreeSet<PathBuf>> {
    let record = match fs::read(root.join(RECORD)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Vec::new()
        }
        record => record?,
    };
    let paths = record.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    let stays_inside =
        |path: &PathBuf| path.components().all(|part| matches!(part, Component::Normal(_)));
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).filter(stays_inside).collect())
}

/// Whether `root` is missing or empty, but for a record.
pub fn is_vacant(root: &Path) -> bool {
    let mut names =
        fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.all(|name| name.as_bytes().starts_with(RECORD.as_bytes()))
}

fn record<'a>(root: &Path, paths: impl Iterator<Item = &'a PathBuf>) -> io::Result<()> {
    let record: Vec<u8> =
        paths.flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect();
    replace(&root.join(RECORD), |new| fs::write(new, record))
}

fn replace(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    // A process id is not unique among the nodes that share a file system.
    let new = path.with_file_name(format!("{RECORD}.{:x}", RandomState::new().hash_one(path)));
    create(&new).and_then(|()| fs::rename(&new, path)).inspect_err(|_| {
        let _ = fs::remove_file(&new);
    })
}

fn remove_all(root: &Path, paths: &BTreeSet<PathBuf>) -> io::Result<()> {
    for path in paths.iter().rev() {
        let mut parents = path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
        if parents.any(|parent| root.join(parent).is_symlink()) {
            continue;
        }
        let path = root.join(path);
        let is_directory = path.is_dir() && !path.is_symlink();
        match if is_directory { fs::remove_dir(path) } else { fs::remove_file(path) } {
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) =>
            {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(())
}
