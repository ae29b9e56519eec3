//! Unix sockets that carry records and descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::PidfdFlags;

const DESCRIPTOR_ROOM: usize = rustix::cmsg_space!(ScmRights(4));

fn open(flags: SocketFlags) -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags | SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Opens a listening socket that only this user can connect to.
pub(crate) fn listen(path: &Path) -> io::Result<OwnedFd> {
    let socket = open(SocketFlags::NONBLOCK)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::fs::chmod(path, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}

/// Which of `descriptors` are readable or have been hung up, after waiting up to `time_limit` for one.
pub(crate) fn ready(descriptors: &[BorrowedFd], time_limit: Duration) -> Vec<bool> {
    let mut watched: Vec<_> =
        descriptors.iter().map(|&fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let _ = rustix::event::poll(&mut watched, Timespec::try_from(time_limit).ok().as_ref());
    watched.iter().map(|watched| !watched.revents().is_empty()).collect()
}

pub(crate) struct Connection {
    pub socket: OwnedFd,
    /// A pidfd that becomes readable when the other process ends, even if a child that it forked
    /// holds its socket. There is none across PID namespaces.
    pub process: Option<OwnedFd>,
}

impl Connection {
    fn new(socket: OwnedFd) -> Self {
        let pid = rustix::process::Pid::from_raw(peer_of(socket.as_fd()).pid);
        let process =
            pid.and_then(|pid| rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok());
        Self { socket, process }
    }

    /// Connects a blocking socket.
    pub fn to(path: &Path) -> io::Result<Self> {
        let socket = open(SocketFlags::empty())?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(Self::new(socket))
    }

    /// Accepts a non-blocking socket.
    pub fn accept(listener: &OwnedFd) -> io::Result<Self> {
        Ok(Self::new(net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?))
    }

    pub fn send(&self, record: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); DESCRIPTOR_ROOM];
        let mut ancillary = SendAncillaryBuffer::new(&mut room);
        if !descriptors.is_empty() {
            ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let record = [IoSlice::new(record)];
        retry_on_intr(|| net::sendmsg(&self.socket, &record, &mut ancillary, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// Returns the record's length and descriptors. Fails with `UnexpectedEof` once either end has
    /// hung up.
    pub fn receive(&self, record: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let mut room = [MaybeUninit::uninit(); DESCRIPTOR_ROOM];
        let (mut ancillary, mut record) =
            (RecvAncillaryBuffer::new(&mut room), [IoSliceMut::new(record)]);
        let received = retry_on_intr(|| {
            net::recvmsg(&self.socket, &mut record, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut descriptors = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(more) = message {
                descriptors.extend(more);
            }
        }
        match received.bytes {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if received.flags.contains(ReturnFlags::CTRUNC) => {
                Err(rustix::io::Errno::MFILE.into())
            }
            len => Ok((len, descriptors)),
        }
    }

    /// Waits until `other` is readable. Returns false if the connection or the peer process ends
    /// first.
    pub fn wait_for_readable(&self, other: BorrowedFd) -> bool {
        let watch = |fd, events| PollFd::from_borrowed_fd(fd, events);
        let mut watched =
            vec![watch(other, PollFlags::IN), watch(self.socket.as_fd(), PollFlags::RDHUP)];
        watched.extend(self.process.iter().map(|process| watch(process.as_fd(), PollFlags::IN)));
        let _ = rustix::event::poll(&mut watched, None);
        watched[1..].iter().all(|watched| watched.revents().is_empty())
    }

    /// Shuts the connection down, which also ends any call that is blocked on it.
    pub fn hang_up(&self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}

/// The peer's credentials, or invalid ids on failure. rustix's own call assumes a non-zero pid, but
/// the pid of a peer in another PID namespace is zero.
pub(super) fn peer_of(socket: BorrowedFd) -> libc::ucred {
    use std::os::fd::AsRawFd;
    let (mut peer, mut len) = (
        libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX },
        size_of::<libc::ucred>() as libc::socklen_t,
    );
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the kernel writes no more of `peer` than its length.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut peer).cast(), &mut len)
    };
    peer
}
