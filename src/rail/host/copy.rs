//! RMA on host memory by the kernel's cross-process copy, which the initiator runs alone.
//!
//! The kernel checks no keys, so the target keeps a table of live ones in its mailbox. An initiator
//! puts its list of remote pieces there too, and only then checks the key. A target that has struck
//! a key out empties such lists, so even an initiator that was suspended in between copies nothing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use slab::Slab;

use super::Mover;
use super::crew::{Batch, Crew};
use super::mailbox::{self, Layout, Mailbox};
use crate::fabric::{Exposure, Tuning};
use crate::rail::{Cause, Event, Fault, LinkId, Posted, Reach, Registration, Rma, Token};
use crate::sys::process::random;
use crate::wire::RemoteKey;

pub(super) const MAX_PIECES: usize = 512;
/// The unit in which threads share a copy.
const BATCH_BYTES: usize = 256 << 10;
const MAX_IOVECS: usize = MAX_PIECES + TUNING.operation_bytes / BATCH_BYTES;
/// Far too short for a process to end and its pid to be given to another.
const CHECK_LIFETIME: Duration = Duration::from_micros(200);
const MAX_REGIONS: usize = 16_384;
/// Far longer than one copy takes. An initiator that needs more has not yet begun its copy.
const COPY_PATIENCE: Duration = Duration::from_millis(250);

pub(super) const TUNING: Tuning = Tuning {
    operation_bytes: 4 << 20,
    window_bytes: 4 << 20,
    pack_below: 8 << 10,
    pack_from_pieces: 64,
    message_bytes: 128 << 10,
    window_messages: 8,
    buffers: 16,
};

/// One copy in progress.
#[repr(C, align(64))]
struct Visit {
    /// The id of the initiator's mailbox, or zero.
    visitor: AtomicU64,
    key: AtomicU64,
    /// Laid out as `iovec`s.
    pieces: [[AtomicU64; 2]; MAX_IOVECS],
}

#[repr(C)]
struct Annex {
    visits: [Visit; 16],
    /// A key's low bits are its place here.
    live: [AtomicU64; MAX_REGIONS],
    pid: AtomicU64,
    /// A word of the owner's private memory, and its value. The pid may mean another process in
    /// our namespace, or by now.
    proof_address: AtomicU64,
    proof: AtomicU64,
}

fn annex(mailbox: &Mailbox) -> &Annex {
    // SAFETY: the mailbox was opened with our layout, and the annex is all atomics.
    unsafe { &*(mailbox.annex() as *const Annex) }
}

impl Annex {
    fn is_live(&self, key: u64) -> bool {
        key != 0 && self.live[key as usize % MAX_REGIONS].load(SeqCst) == key
    }

    fn check_owner(&self) -> io::Result<libc::pid_t> {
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
}

pub(super) struct Copier {
    own: Arc<Mailbox>,
    keys: Slab<u64>,
    local: Box<[libc::iovec]>,
    batches: Vec<Batch>,
    crew: Crew,
    /// The mailbox whose owner was last checked, its pid, and when that was.
    checked: Option<(u64, libc::pid_t, Instant)>,
    failures: Vec<Event>,
    _proof: Box<u64>,
}

impl Copier {
    pub const LAYOUT: Layout =
        Layout { large_bytes: TUNING.message_bytes, annex_bytes: size_of::<Annex>() };

    pub fn new(own: &Arc<Mailbox>) -> Self {
        let (annex, proof) = (annex(own), Box::new(random()));
        annex.pid.store(std::process::id().into(), Relaxed);
        annex.proof_address.store(&raw const *proof as u64, Relaxed);
        annex.proof.store(*proof, Relaxed);
        Self {
            own: own.clone(),
            keys: Slab::new(),
            local: vec![libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; MAX_IOVECS]
                .into(),
            batches: Vec::new(),
            crew: Crew::new(),
            checked: None,
            failures: Vec::new(),
            _proof: proof,
        }
    }

    /// The target's pid, checked anew unless that has only just been done.
    fn pid_of(&mut self, target: &Mailbox) -> Result<libc::pid_t, Fault> {
        let (id, now) = (target.address.id, Instant::now());
        if let Some((_, pid, _)) =
            self.checked.filter(|&(last, _, at)| last == id && now - at < CHECK_LIFETIME)
        {
            return Ok(pid);
        }
        let gone =
            |error| Fault::new(Cause::Gone, format!("its process cannot be reached: {error}"));
        let pid = annex(target).check_owner().map_err(gone)?;
        self.checked = Some((id, pid, now));
        Ok(pid)
    }

    /// Writes out both lists of pieces, and cuts them into batches.
    fn lay_out(&mut self, pid: libc::pid_t, visit: &Visit, rma: &Rma) {
        let cut = |(local, remote, len): (usize, u64, usize)| {
            (0..len)
                .step_by(BATCH_BYTES)
                .map(move |done| (local + done, remote + done as u64, BATCH_BYTES.min(len - done)))
        };
        self.batches.clear();
        let mut room = 0;
        for (((local, remote, len), ours), theirs) in
            rma.pieces().flat_map(cut).zip(&mut *self.local).zip(&visit.pieces)
        {
            *ours = libc::iovec { iov_base: local as *mut _, iov_len: len };
            theirs[0].store(remote, Relaxed);
            theirs[1].store(len as u64, Relaxed);
            match self.batches.last_mut().filter(|_| len <= room) {
                Some(batch) => batch.count += 1,
                None => {
                    let (local, remote) = (&raw const *ours as usize, theirs.as_ptr() as usize);
                    self.batches.push(Batch {
                        operation: rma.operation,
                        pid,
                        local,
                        remote,
                        count: 1,
                    });
                    room = BATCH_BYTES;
                }
            }
            room -= len;
        }
    }

    /// # Safety
    ///
    /// The local pieces are registered memory.
    unsafe fn copy(&mut self, peer: &Mailbox, visit: &Visit, rma: &Rma) -> Result<(), Fault> {
        let (pid, target) = (self.pid_of(peer)?, annex(peer));
        self.lay_out(pid, visit, rma);
        visit.key.store(rma.remote.key, SeqCst);
        fence(SeqCst);
        // SAFETY: the caller's promise, and the lists stay until this returns.
        let copied =
            target.is_live(rma.remote.key).then(|| unsafe { self.crew.run(&self.batches) });
        match copied {
            Some(bytes) if bytes as u64 == rma.span.bytes => Ok(()),
            _ if !target.is_live(rma.remote.key) => {
                Err(Fault::new(Cause::Rejected, crate::wire::Refusal::NoSuchRegion))
            }
            _ => {
                self.checked = None;
                self.pid_of(peer)?;
                let reason =
                    "the kernel could not copy it; registered memory must stay mapped and writable";
                Err(Fault::new(Cause::Rejected, reason))
            }
        }
    }
}

impl Mover for Copier {
    unsafe fn register(&mut self, range: Exposure) -> Result<Registration, String> {
        let place = self.keys.vacant_key();
        let word = annex(&self.own)
            .live
            .get(place)
            .ok_or_else(|| format!("the same-host path takes at most {MAX_REGIONS} regions"))?;
        let key = (random() | 1 << 63) / MAX_REGIONS as u64 * MAX_REGIONS as u64 + place as u64;
        word.store(key, SeqCst);
        Ok(Registration {
            handle: self.keys.insert(key),
            descriptor: 0,
            key: RemoteKey { key, origin: range.address as u64 },
        })
    }

    fn deregister(&mut self, handle: usize) {
        let Some(key) = self.keys.try_remove(handle) else { return };
        let annex = annex(&self.own);
        annex.live[handle].store(0, SeqCst);
        let is_ours = |visit: &&Visit| visit.key.load(SeqCst) == key;
        for visit in annex.visits.iter().filter(is_ours) {
            // Taking the key keeps the visit from being reused while we empty it.
            if visit.key.compare_exchange(key, STRUCK, SeqCst, SeqCst).is_ok() {
                visit.pieces.iter().for_each(|[_, len]| len.store(0, SeqCst));
                let deadline = Instant::now() + COPY_PATIENCE;
                while visit.visitor.load(SeqCst) != 0 && Instant::now() < deadline {
                    std::thread::sleep(Duration::from_micros(50));
                }
                visit.key.store(0, SeqCst);
            }
        }
    }

    fn reach(&self, peer: &Mailbox) -> Reach {
        match annex(peer).check_owner() {
            Ok(_) => Reach::Rma,
            Err(_) if !mailbox::is_alive(peer.address.id) => Reach::Rma,
            Err(error) => {
                tracing::warn!(
                    "a peer on this host is reached through shared buffers, which needs its progress thread, since the \
                     kernel refuses to copy across processes ({error}); see kernel.yama.ptrace_scope"
                );
                Reach::Messages
            }
        }
    }

    unsafe fn post(&mut self, _: LinkId, peer: &Mailbox, rma: &Rma, token: Token) -> Posted {
        let (target, id) = (annex(peer), self.own.address.id);
        let Some(visit) = target.visits.iter().find(|visit| visit.enter(id)) else {
            return Posted::Busy;
        };
        // SAFETY: the caller's promise.
        let result = unsafe { self.copy(peer, visit, rma) };
        let _ = visit.key.compare_exchange(rma.remote.key, 0, SeqCst, SeqCst);
        visit.visitor.store(0, SeqCst);
        if result.is_ok() {
            return Posted::Delivered;
        }
        self.failures.push(Event::Completed { token, result });
        Posted::Pending
    }

    fn poll(&mut self, _: Instant, events: &mut Vec<Event>) -> bool {
        events.append(&mut self.failures);
        false
    }

    fn longest_sleep(&self) -> Duration {
        if self.failures.is_empty() { Duration::MAX } else { Duration::ZERO }
    }

    fn reclaim(&mut self) {
        for visit in &annex(&self.own).visits {
            let visitor = visit.visitor.load(SeqCst);
            if visitor != 0 && !mailbox::is_alive(visitor) && visit.visitor.load(SeqCst) == visitor
            {
                visit.key.store(0, SeqCst);
                visit.visitor.store(0, SeqCst);
            }
        }
    }
}

/// In place of a visit's key while the target empties its list. No key has its top bit clear.
const STRUCK: u64 = 1;

impl Visit {
    fn enter(&self, visitor: u64) -> bool {
        if self.key.load(SeqCst) != 0
            || self.visitor.compare_exchange(0, visitor, SeqCst, Relaxed).is_err()
        {
            return false;
        }
        let is_free = self.key.load(SeqCst) == 0;
        if !is_free {
            self.visitor.store(0, SeqCst);
        }
        is_free
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        let handles: Vec<_> = self.keys.iter().map(|(handle, _)| handle).collect();
        handles.into_iter().for_each(|handle| self.deregister(handle));
    }
}
