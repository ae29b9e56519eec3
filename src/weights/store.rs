//! Where publishers and subscribers find each other.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::sys::process;

/// No record of ours is larger.
const LARGEST_RECORD: u64 = 1 << 20;

/// Small records that all publishers and subscribers can reach. They hold no weights, but whoever reads
/// them can read the weights, so a store is as secret as metadata.
///
/// Keys are made of letters, digits and `._-`. A store is only called from within the calls of
/// [`Publisher`](super::Publisher) and [`Subscriber`](super::Subscriber), on their caller's thread.
pub trait Store: Send + Sync {
    /// The record, or `None` at once if there is none.
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Replaces the record, so that `get` gives either the old or the new.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;
}

/// A store in a directory of a shared file system.
#[derive(Debug)]
pub struct Directory(PathBuf);

impl Directory {
    /// The records go into the subdirectory `slingrail-weights`, which only this user may enter. Both
    /// are made if they are missing.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().join("slingrail-weights");
        let refuse = |reason: String| Error::Store(format!("{}: {reason}", path.display()));
        let open = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            io::Result::Ok((fs::symlink_metadata(&path)?, std::path::absolute(&path)?))
        };
        let (status, absolute) = open()
            .map_err(|error| refuse(format!("{error}; name a directory that you can write")))?;
        if !status.is_dir() || status.uid() != rustix::process::geteuid().as_raw() {
            return Err(refuse(
                "it is a link or another user's; name a directory of your own".into(),
            ));
        } else if status.mode() & 0o077 != 0 {
            return Err(refuse(
                "other users have access to it, and could read the weights; run `chmod 700` on it"
                    .into(),
            ));
        }
        Ok(Self(absolute))
    }
}

impl Store for Directory {
    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let mut value = Vec::new();
        let file = fs::File::open(self.0.join(key));
        match file.and_then(|file| file.take(LARGEST_RECORD).read_to_end(&mut value)) {
            Ok(_) => Ok(Some(value)),
            // On NFS, a record that is replaced meanwhile is stale. Records are looked up again.
            Err(it)
                if matches!(
                    it.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let draft = self.0.join(format!(".{:016x}", process::random()));
        let write = || {
            let mut options = OpenOptions::new();
            options.write(true).create_new(true).mode(0o600).open(&draft)?.write_all(value)?;
            fs::rename(&draft, self.0.join(key))
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}
