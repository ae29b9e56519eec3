//! RMA on host memory by the kernel's cross-process copy, which the initiator runs alone.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::RmaBackend;
use super::mailbox::Mailbox;
use super::rkey_table::{Keys, RkeyTable};
use crate::plan::Operation;
use crate::rail::{Cause, Event, Fault, LinkId, Posted, Rma, Token};
use crate::wire::{Refusal, UNWRITABLE_PAGE};

/// How long a pid check stays valid: far too short for a process to exit and its pid to be reused.
const CHECK_LIFETIME: Duration = Duration::from_micros(200);

thread_local! {
    /// The mailbox whose owner this thread last checked, its pid, and when that was.
    static CHECKED: Cell<Option<(u64, libc::pid_t, Instant)>> = const { Cell::new(None) };
}

/// The target's pid, checked anew unless that has only just been done.
fn pid_of(target: &Mailbox) -> Result<libc::pid_t, Fault> {
    let (id, now) = (target.address.id, Instant::now());
    if let Some((_, pid, _)) =
        CHECKED.get().filter(|&(last, _, at)| last == id && now - at < CHECK_LIFETIME)
    {
        return Ok(pid);
    }
    let gone = |error| Fault::new(Cause::Gone, format!("its process cannot be reached: {error}"));
    let pid = RkeyTable::of(target).check_owner().map_err(gone)?;
    CHECKED.set(Some((id, pid, now)));
    Ok(pid)
}

/// One operation, whose remote pieces are in a copy slot of the target. Dropping it frees the slot.
struct PreparedCopy {
    target: Arc<Mailbox>,
    slot: usize,
    /// Laid out as `iovec`s.
    local: SmallVec<[[usize; 2]; 1]>,
    operation: Operation,
    key: u64,
    bytes: u64,
}

impl PreparedCopy {
    /// # Safety
    ///
    /// The local pieces are registered memory.
    unsafe fn run(&self) -> Result<(), Fault> {
        let (pid, table) = (pid_of(&self.target)?, RkeyTable::of(&self.target));
        let slot = table.copy_slot(self.slot);
        slot.announce(self.key);
        fence(SeqCst);
        let call = match self.operation {
            Operation::Read => libc::process_vm_readv,
            Operation::Write => libc::process_vm_writev,
        };
        let (local, remote, count) =
            (self.local.as_ptr().cast(), slot.pieces.as_ptr().cast(), self.local.len() as _);
        // SAFETY: the caller's promise. The kernel reads both lists once, as the call begins.
        let copy = || unsafe { call(pid, local, count, remote, count, 0) };
        match table.allows(self.key, self.operation).then(copy) {
            Some(bytes) if bytes as u64 == self.bytes => Ok(()),
            _ if !table.is_live(self.key) => {
                Err(Fault::new(Cause::Rejected, Refusal::NoSuchRegion))
            }
            None => Err(Fault::new(Cause::Rejected, Refusal::ReadOnly)),
            _ => {
                CHECKED.set(None);
                pid_of(&self.target)?;
                let reason = format!(
                    "a page of the source cannot be read, or one of the destination written: {UNWRITABLE_PAGE}"
                );
                Err(Fault::new(Cause::Rejected, reason))
            }
        }
    }
}

impl Drop for PreparedCopy {
    fn drop(&mut self) {
        RkeyTable::of(&self.target).copy_slot(self.slot).release(self.key);
    }
}

pub(super) struct KernelCopy {
    own: Arc<Mailbox>,
    keys: Arc<Keys>,
    _proof: Box<u64>,
}

impl KernelCopy {
    pub fn new(own: &Arc<Mailbox>, keys: Arc<Keys>) -> Self {
        Self { own: own.clone(), keys, _proof: RkeyTable::of(own).set_owner() }
    }
}

impl RmaBackend for KernelCopy {
    unsafe fn post(&mut self, _: LinkId, peer: &Arc<Mailbox>, rma: &Rma, _: Token) -> Posted {
        let table = RkeyTable::of(peer);
        let Some(slot) = table.acquire(self.own.address.id) else { return Posted::Busy };
        let local = rma.pieces().zip(&table.copy_slot(slot).pieces).map(
            |((local, remote, len), theirs)| {
                theirs[0].store(remote, Relaxed);
                theirs[1].store(len as u64, Relaxed);
                [local, len]
            },
        );
        let (operation, key, bytes) = (rma.operation, rma.remote.key, rma.span.bytes());
        let copy = PreparedCopy {
            target: peer.clone(),
            slot,
            local: local.collect(),
            operation,
            key,
            bytes,
        };
        // SAFETY: the caller's promise lasts until the operation has ended.
        Posted::Copy(Box::new(move || unsafe { copy.run() }))
    }

    fn poll(&mut self, _: Instant, _: &mut Vec<Event>) -> bool {
        false
    }

    fn longest_sleep(&self) -> Duration {
        Duration::MAX
    }

    fn reclaim(&mut self) {
        RkeyTable::of(&self.own).reclaim();
    }
}

impl Drop for KernelCopy {
    fn drop(&mut self) {
        self.keys.close();
    }
}
