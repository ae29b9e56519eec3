//! The part of a mailbox that guards its owner's memory against the kernel's cross-process copy.
//!
//! The kernel checks no rkeys, so the target keeps a table of live ones. An initiator writes its
//! remote iovec list here too, and only then checks the rkey. A target that invalidates an rkey
//! zeroes such lists, so even an initiator that was suspended in between copies nothing. A copy
//! that is already in the kernel cannot be stopped, and is waited for.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::mailbox::{Address, Mailbox, MailboxLayout};
use super::presence::{self, Presence};
use crate::fabric::{Access, HOST, MemoryRange};
use crate::plan::Operation;
use crate::rail::registry::Registry;
use crate::rail::{Reach, Registrar, Registration};
use crate::sys::process::{namespace, random};
use crate::sys::sync::lock;
use crate::sys::warnings::Warnings;
use crate::sys::{logging, network, task};
use crate::wire::{RailAddress, RemoteKey};

pub(super) const MAX_PIECES: usize = 512;
const MAX_REGIONS: usize = 16_384;
/// Replaces a copy slot's key while the target zeroes its list. Real keys have the top bit set.
const INVALIDATED: u64 = 1;
/// Set in a key that allows writes. Flipping the bit gives a key that is not live.
const WRITABLE: u64 = 1 << 62;
/// Longer than nearly every copy takes.
const USUAL_COPY: Duration = Duration::from_millis(2);
const WARN_AFTER: Duration = Duration::from_secs(1);

pub(super) const LAYOUT: MailboxLayout = MailboxLayout {
    large_bytes: HOST.tuning.message_bytes,
    rkey_table_bytes: size_of::<RkeyTable>(),
};

/// One copy in progress.
#[repr(C, align(64))]
pub(super) struct CopySlot {
    /// The id of the initiator's mailbox, or zero.
    initiator: AtomicU64,
    thread: AtomicU64,
    key: AtomicU64,
    /// Laid out as `iovec`s.
    pub pieces: [[AtomicU64; 2]; MAX_PIECES],
}

#[repr(C)]
pub(super) struct RkeyTable {
    copy_slots: [CopySlot; 16],
    /// The live rkeys, indexed by their low bits.
    live: [AtomicU64; MAX_REGIONS],
    pid: AtomicU64,
    user_namespace: AtomicU64,
    /// The address and value of a word in the owner's private memory. Reading it verifies `pid`,
    /// which may name another process in our namespace, or have been reused.
    proof_address: AtomicU64,
    proof: AtomicU64,
}

impl RkeyTable {
    pub fn of(mailbox: &Mailbox) -> &Self {
        // SAFETY: the mailbox was opened with our layout, and the rkey table is all atomics.
        unsafe { &*(mailbox.rkey_table() as *const Self) }
    }

    /// Marks the table as this process's, for as long as the result lives.
    pub fn set_owner(&self) -> Box<u64> {
        let proof = Box::new(random());
        self.pid.store(std::process::id().into(), Relaxed);
        self.user_namespace.store(namespace("user"), Relaxed);
        self.proof_address.store(&raw const *proof as u64, Relaxed);
        self.proof.store(*proof, Relaxed);
        proof
    }

    pub fn is_live(&self, key: u64) -> bool {
        key != 0 && self.live[key as usize % MAX_REGIONS].load(SeqCst) == key
    }

    pub fn allows(&self, key: u64, operation: Operation) -> bool {
        self.is_live(key) && (operation == Operation::Read || key & WRITABLE != 0)
    }

    pub fn check_owner(&self) -> io::Result<libc::pid_t> {
        let (pid, mut found) = (self.pid.load(Relaxed) as libc::pid_t, 0u64);
        let local = libc::iovec { iov_base: (&raw mut found).cast(), iov_len: 8 };
        let remote =
            libc::iovec { iov_base: self.proof_address.load(Relaxed) as *mut _, iov_len: 8 };
        // SAFETY: the kernel writes at most the eight bytes of `found`.
        match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            _ if found == self.proof.load(Relaxed) => Ok(pid),
            _ => Err(io::Error::from_raw_os_error(libc::ESRCH)),
        }
    }

    pub fn acquire(&self, initiator: u64) -> Option<usize> {
        self.copy_slots.iter().position(|slot| slot.acquire(initiator))
    }

    pub fn copy_slot(&self, index: usize) -> &CopySlot {
        &self.copy_slots[index]
    }

    /// Frees what dead initiators held.
    pub fn reclaim(&self) {
        for slot in &self.copy_slots {
            let initiator = slot.initiator.load(SeqCst);
            if initiator != 0
                && !presence::is_alive(initiator)
                && slot.initiator.load(SeqCst) == initiator
            {
                slot.key.store(0, SeqCst);
                slot.initiator.store(0, SeqCst);
            }
        }
    }

    /// Returns once no copy under `key` can move a byte any more.
    fn invalidate(&self, key: u64) {
        // The entry may already have been reused for another key.
        let _ = self.live[key as usize % MAX_REGIONS].compare_exchange(key, 0, SeqCst, SeqCst);
        for slot in self.copy_slots.iter().filter(|slot| slot.key.load(SeqCst) == key) {
            // Replacing the key keeps the slot from being reused while we zero its list.
            if slot.key.compare_exchange(key, INVALIDATED, SeqCst, SeqCst).is_ok() {
                slot.pieces.iter().for_each(|[_, len]| len.store(0, SeqCst));
                slot.wait_for_copy();
                let _ = slot.key.compare_exchange(INVALIDATED, 0, SeqCst, SeqCst);
            }
        }
    }
}

impl CopySlot {
    fn acquire(&self, initiator: u64) -> bool {
        if self.key.load(SeqCst) != 0
            || self.initiator.compare_exchange(0, initiator, SeqCst, Relaxed).is_err()
        {
            return false;
        }
        let is_free = self.key.load(SeqCst) == 0;
        if !is_free {
            self.initiator.store(0, SeqCst);
        }
        is_free
    }

    /// This thread has written its pieces, and is about to check `key` and to copy.
    pub fn announce(&self, key: u64) {
        self.thread.store(task::current().into(), Relaxed);
        self.key.store(key, SeqCst);
    }

    pub fn release(&self, key: u64) {
        let _ = self.key.compare_exchange(key, 0, SeqCst, SeqCst);
        self.initiator.store(0, SeqCst);
    }

    /// Waits until the initiator has released the slot, or is halted outside the kernel, which then
    /// has yet to read the list.
    fn wait_for_copy(&self) {
        let (began, thread) = (Instant::now(), self.thread.load(Relaxed) as u32);
        let mut has_warned = false;
        loop {
            let (initiator, waited) = (self.initiator.load(SeqCst), began.elapsed());
            let has_halted = || !presence::is_alive(initiator) || task::is_halted(thread);
            let is_reclaimed = self.key.load(SeqCst) != INVALIDATED;
            if initiator == 0 || is_reclaimed || (waited > USUAL_COPY && has_halted()) {
                return;
            }
            if waited > WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                logging::warn!(
                    "a deregistration waits for thread {thread} of a peer on this host, whose copy \
                     waits for a page and cannot be stopped"
                );
            }
            std::thread::sleep((waited / 8).clamp(USUAL_COPY / 40, USUAL_COPY));
        }
    }
}

struct LiveKey(Arc<Mailbox>, u64);

impl Drop for LiveKey {
    fn drop(&mut self) {
        RkeyTable::of(&self.0).invalidate(self.1);
    }
}

/// The keys of our own mailbox.
pub(super) struct Keys {
    live: Registry<LiveKey, Arc<Mailbox>>,
    own: u64,
    stack: u64,
    warnings: Warnings,
}

impl Keys {
    pub fn new(own: &Arc<Mailbox>) -> Self {
        Self {
            live: Registry::new(own.clone()),
            own: own.address.id,
            stack: network::stack(),
            warnings: Warnings::default(),
        }
    }

    pub fn close(&self) {
        self.live.close();
    }

    /// Opens a peer's mailbox. The error has a reason, unless the peer is on another host or gone.
    fn find(&self, rail: &RailAddress) -> Result<Mailbox, Option<String>> {
        if network::are_different_hosts(rail.stack, self.stack) {
            return Err(None);
        }
        let address = Address::from(rail);
        let reason = match Mailbox::open(address, LAYOUT) {
            Ok(peer) if presence::of(self.own) == Presence::There => return Ok(peer),
            Ok(_) => "our files have been removed from /dev/shm".into(),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => "it belongs to another user".into(),
            Err(_) if rail.stack != self.stack => return Err(None),
            Err(error) if error.kind() != io::ErrorKind::NotFound => format!("its mailbox cannot be opened: {error}"),
            Err(_) if presence::of(address.id) != Presence::Missing => return Err(None),
            Err(_) => "its files are not in our /dev/shm: it has another, they were removed, or it has closed".into(),
        };
        Err(Some(reason))
    }
}

impl Registrar for Keys {
    unsafe fn register(&self, range: MemoryRange) -> Result<Registration, String> {
        self.live.while_open(|keys, own| {
            let mut keys = lock(keys);
            let place = keys.vacant_key();
            let word = (RkeyTable::of(own).live.get(place))
                .ok_or_else(|| format!("the same-host path takes at most {MAX_REGIONS} regions"))?;
            let key = (random() | 1 << 63) / MAX_REGIONS as u64 * MAX_REGIONS as u64 + place as u64;
            let key = if range.access == Access::Full { key | WRITABLE } else { key & !WRITABLE };
            word.store(key, SeqCst);
            Ok(Registration {
                shift: 0,
                handle: keys.insert(LiveKey(own.clone(), key)),
                descriptor: 0,
                key: RemoteKey { key, origin: range.address as u64 },
            })
        })
    }

    fn deregister(&self, handle: usize) {
        self.live.remove(handle);
    }

    fn reach(&self, address: &RailAddress) -> Reach {
        let peer = match self.find(address) {
            Ok(peer) => peer,
            Err(reason) => {
                reason.into_iter().for_each(|reason| self.warnings.once(format!(
                    "a peer on this host is reached through the network, which is slower, since {reason}"
                )));
                return Reach::Nothing;
            }
        };
        let (rkey_table, id) = (RkeyTable::of(&peer), peer.address.id);
        let reason = match rkey_table.check_owner() {
            Ok(_) => return Reach::Rma,
            Err(_) if !presence::is_alive(id) => return Reach::Rma,
            Err(_) if !presence::shares_pids(id) => {
                "it is in another PID namespace; give both the same to make that faster".into()
            }
            Err(_) if rkey_table.user_namespace.load(Relaxed) != namespace("user") => {
                "it is in another user namespace; give both the same to make that faster".into()
            }
            Err(error) => format!(
                "the kernel refuses to copy across processes ({error}); see kernel.yama.ptrace_scope \
                 and the container's seccomp profile"
            ),
        };
        self.warnings.once(format!(
            "a peer on this host is reached through shared buffers, which needs its progress thread, \
             since {reason}"
        ));
        Reach::Messages
    }
}
