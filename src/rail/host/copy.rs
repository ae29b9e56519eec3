//! RMA on host memory by the kernel's cross-process copy, which the initiator runs alone.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use super::RmaBackend;
use super::mailbox::Mailbox;
use super::rkey_table::{CopySlot, Keys, MAX_PIECES, RkeyTable};
use crate::plan::Operation;
use crate::rail::{Cause, Event, Fault, LinkId, Posted, Rma, Token};
use crate::wire::{Refusal, UNWRITABLE_PAGE};

/// How long a pid check stays valid: far too short for a process to exit and its pid to be reused.
const CHECK_LIFETIME: Duration = Duration::from_micros(200);

pub(super) struct KernelCopy {
    own: Arc<Mailbox>,
    keys: Arc<Keys>,
    /// Laid out as `iovec`s.
    local: Box<[[usize; 2]; MAX_PIECES]>,
    /// The mailbox whose owner was last checked, its pid, and when that was.
    checked: Option<(u64, libc::pid_t, Instant)>,
    failures: Vec<Event>,
    _proof: Box<u64>,
}

impl KernelCopy {
    pub fn new(own: &Arc<Mailbox>, keys: Arc<Keys>) -> Self {
        Self {
            own: own.clone(),
            keys,
            local: Box::new([[0; 2]; MAX_PIECES]),
            checked: None,
            failures: Vec::new(),
            _proof: RkeyTable::of(own).set_owner(),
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
        let pid = RkeyTable::of(target).check_owner().map_err(gone)?;
        self.checked = Some((id, pid, now));
        Ok(pid)
    }

    /// # Safety
    ///
    /// The local pieces are registered memory.
    unsafe fn copy(&mut self, peer: &Mailbox, slot: &CopySlot, rma: &Rma) -> Result<(), Fault> {
        let (pid, target, mut count) = (self.pid_of(peer)?, RkeyTable::of(peer), 0);
        let lists = self.local.iter_mut().zip(&slot.pieces);
        for ((local, remote, len), (ours, theirs)) in rma.pieces().zip(lists) {
            *ours = [local, len];
            theirs[0].store(remote, Relaxed);
            theirs[1].store(len as u64, Relaxed);
            count += 1;
        }
        slot.announce(rma.remote.key);
        fence(SeqCst);
        let call = match rma.operation {
            Operation::Read => libc::process_vm_readv,
            Operation::Write => libc::process_vm_writev,
        };
        let (local, remote) = (self.local.as_ptr().cast(), slot.pieces.as_ptr().cast());
        // SAFETY: the caller's promise. The kernel reads both lists once, as the call begins.
        let copy = || unsafe { call(pid, local, count, remote, count, 0) };
        match target.allows(rma.remote.key, rma.operation).then(copy) {
            Some(bytes) if bytes as u64 == rma.span.bytes() => Ok(()),
            _ if !target.is_live(rma.remote.key) => {
                Err(Fault::new(Cause::Rejected, Refusal::NoSuchRegion))
            }
            None => Err(Fault::new(Cause::Rejected, Refusal::ReadOnly)),
            _ => {
                self.checked = None;
                self.pid_of(peer)?;
                let reason = format!(
                    "a page of the source cannot be read, or one of the destination written: {UNWRITABLE_PAGE}"
                );
                Err(Fault::new(Cause::Rejected, reason))
            }
        }
    }
}

impl RmaBackend for KernelCopy {
    unsafe fn post(&mut self, _: LinkId, peer: &Mailbox, rma: &Rma, token: Token) -> Posted {
        let Some(slot) = RkeyTable::of(peer).acquire(self.own.address.id) else {
            return Posted::Busy;
        };
        // SAFETY: the caller's promise.
        let result = unsafe { self.copy(peer, slot, rma) };
        slot.release(rma.remote.key);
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
        RkeyTable::of(&self.own).reclaim();
    }
}

impl Drop for KernelCopy {
    fn drop(&mut self) {
        self.keys.close();
    }
}
