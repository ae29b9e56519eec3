//! The secret by which the two processes authenticate each other, since metadata opens memory to
//! whoever has it. The secret itself never crosses the network.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hmac_sha256::HMAC;

use crate::failure::Failure;
use crate::system::variable;

pub const KEY_VARIABLE: &str = "SLINGRAIL_KEY";
const SHORTEST_KEY: usize = 16;
const GREETING: &[u8; 16] = b"slingrail pair 1";

fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

pub fn generate() -> io::Result<String> {
    Ok(random()?.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Where keys are kept. On a cluster, every node sees the same home directory.
pub fn directory() -> Result<PathBuf, Failure> {
    let home = std::env::home_dir().filter(|home| home.is_absolute());
    home.map(|home| home.join(".slingrail"))
        .ok_or(Failure::BadInput("HOME is not set; set it to a directory of yours".into()))
}

/// The key for `--listen` and `--connect`, and where it is from.
pub fn persistent() -> Result<(String, String), Failure> {
    let (key, origin) = match variable(KEY_VARIABLE) {
        Some(key) => (key, KEY_VARIABLE.to_owned()),
        None => {
            let path = directory()?.join("key");
            let key = read_or_create(&path).map_err(|error| {
                Failure::Failed(format!(
                    "cannot use the key in {path:?}: {error}; remove it, or set {KEY_VARIABLE}"
                ))
            })?;
            (key.trim().to_owned(), path.display().to_string())
        }
    };
    if key.len() < SHORTEST_KEY {
        return Err(Failure::BadInput(format!(
            "the key in {origin} is too easy to guess; use at least {SHORTEST_KEY} characters, as from `openssl rand -hex 16`"
        )));
    }
    Ok((key, origin))
}

fn read_or_create(path: &Path) -> io::Result<String> {
    if !path.exists() {
        // If both sides get here at once, the first hard link wins.
        match publish(path, &generate()?, |draft, path| fs::hard_link(draft, path)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    read_private(path)
}

/// Writes a file that only this user can read, and has `place` give it its name once it is whole.
pub fn publish(
    path: &Path,
    contents: &str,
    place: impl FnOnce(&Path, &Path) -> io::Result<()>,
) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let draft = path.with_file_name(format!("draft-{:016x}", fastrand::u64(..)));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let result = writeln!(file, "{contents}")
        .and_then(|()| file.sync_all())
        .and_then(|()| place(&draft, path));
    let _ = fs::remove_file(&draft);
    result
}

/// Reads a file, unless someone else could have read or written it.
pub fn read_private(path: &Path) -> io::Result<String> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::new(ErrorKind::PermissionDenied, "other users have access to it"));
    }
    io::read_to_string(file)
}

/// The listener's half of the handshake. The client must prove that it has the key first.
pub fn authenticate_client(socket: &mut (impl Read + Write), key: &str) -> io::Result<()> {
    let challenge = random()?;
    socket.write_all(&[&GREETING[..], &challenge].concat())?;
    let (theirs, proof) = (read::<32>(socket)?, read::<32>(socket)?);
    if !HMAC::verify([&b"caller"[..], &challenge, &theirs].concat(), key, &proof) {
        socket.write_all(&[0; 32])?;
        return Err(other_key());
    }
    socket.write_all(&HMAC::mac([&b"listener"[..], &challenge, &theirs].concat(), key))
}

/// The client's half of the handshake. Nothing is sent to a server without our greeting.
pub fn authenticate_server(socket: &mut (impl Read + Write), key: &str) -> io::Result<()> {
    if read(socket)? != *GREETING {
        return Err(io::Error::new(ErrorKind::InvalidData, "what listens there is not slingrail"));
    }
    let (challenge, ours) = (read::<32>(socket)?, random()?);
    let proof = HMAC::mac([&b"caller"[..], &challenge, &ours].concat(), key);
    socket.write_all(&[ours, proof].concat())?;
    let is_genuine =
        HMAC::verify([&b"listener"[..], &challenge, &ours].concat(), key, &read(socket)?);
    if is_genuine { Ok(()) } else { Err(other_key()) }
}

fn other_key() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "it has another key")
}

fn read<const N: usize>(socket: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).map(|()| bytes)
}
