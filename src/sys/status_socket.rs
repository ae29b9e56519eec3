//! The sockets on which this user's engines report their status.
//!
//! Their names are abstract: they leave no file, and only this network namespace sees them.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::local_socket::peer_of;

/// The 1 is the version of the status format.
fn prefix() -> String {
    format!("slingrail-status-1-{}-", geteuid().as_raw())
}

pub(crate) fn listen(id: u64) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(format!("{}{id}", prefix()))?)
}

/// The ids of the engines that are listening.
pub(crate) fn list() -> io::Result<BTreeSet<u64>> {
    let (table, marker) = (std::fs::read("/proc/net/unix")?, format!(" @{}", prefix()));
    let id = |line: &str| line.split_once(&marker)?.1.parse().ok();
    Ok(String::from_utf8_lossy(&table).lines().filter_map(id).collect())
}

/// Connects without blocking, even if the engine has long stopped accepting.
pub(crate) fn connect(id: u64) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(
        &socket,
        &SocketAddrUnix::new_abstract_name(format!("{}{id}", prefix()).as_bytes())?,
    )?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false).map(|()| stream)
}

/// The peer's pid, if the peer belongs to this user. The pid is 0 in another PID namespace.
pub(crate) fn trusted_process(stream: &UnixStream) -> Option<u32> {
    let peer = peer_of(stream.as_fd());
    (peer.uid == geteuid().as_raw()).then_some(peer.pid as u32)
}
