//! One importer as its exporter sees it: what it has been lent, and how that is taken back.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::pages::{Claims, FencePage, RevocationPage, wait_until};
use crate::sys::logging;
use crate::sys::sync::lock;

/// A dead process's launches end, or are thrown away by the driver, well within this.
const AFTERLIFE: Duration = Duration::from_secs(1);
/// How long a deregistration waits for an importer to unmap. Freeing before that is undefined, though
/// in practice the memory only stays allocated until then.
const UNMAPPING_TIMEOUT: Duration = Duration::from_millis(250);
const WORTH_A_WARNING: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Loans {
    /// For each region, the bases of its chunks that have been lent.
    regions: FxHashMap<u64, FxHashSet<usize>>,
    /// For each of those, its id and how many regions lie in it.
    chunks: FxHashMap<usize, (u64, usize)>,
    last_id: u64,
    /// Closed if it fills up, which tells the importer to let go of everything.
    pipe: Option<File>,
    /// A revocation whose unmapping was not waited out. No later one is, until it has been done.
    overdue: u64,
}

pub(super) struct RemoteInitiator {
    pub is_this_process: bool,
    pub left_at: OnceLock<Instant>,
    fence_page: FencePage,
    revocation_page: RevocationPage,
    loans: Mutex<Loans>,
}

/// A revocation that has yet to take effect.
pub(super) struct Revocation {
    claims: Claims,
    /// Its number, if it leaves the importer something to unmap.
    unmaps: Option<u64>,
}

impl RemoteInitiator {
    pub fn new(
        [fence_page, revocation_page, pipe]: [OwnedFd; 3],
        is_this_process: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            is_this_process,
            left_at: OnceLock::new(),
            fence_page: FencePage::open(fence_page.into())?,
            revocation_page: RevocationPage::open(&revocation_page.into())?,
            loans: Mutex::new(Loans { pipe: Some(pipe.into()), ..Loans::default() }),
        })
    }

    pub fn has_on_loan(&self, base: usize) -> bool {
        lock(&self.loans).chunks.contains_key(&base)
    }

    /// Gives the chunk's id. While it is on loan it is registered, and so is the same memory.
    pub fn lend(&self, region: u64, base: usize) -> u64 {
        let Loans { regions, chunks, last_id, .. } = &mut *lock(&self.loans);
        let (id, users) = chunks.entry(base).or_insert_with(|| {
            *last_id += 1;
            (*last_id, 0)
        });
        *users += usize::from(regions.entry(region).or_default().insert(base));
        *id
    }

    /// `None` if the region was never lent to it.
    pub fn revoke(&self, region: u64) -> Option<Revocation> {
        let Loans { regions, chunks, pipe, .. } = &mut *lock(&self.loans);
        let held = chunks.len();
        for base in regions.remove(&region)? {
            let users = chunks.get_mut(&base).map(|(_, users)| users);
            if users.is_some_and(|users| std::mem::replace(users, *users - 1) == 1) {
                chunks.remove(&base);
            }
        }
        let number = self.revocation_page.revoked().fetch_add(1, SeqCst) + 1;
        pipe.take_if(|pipe| pipe.write_all(&region.to_le_bytes()).is_err());
        Some(Revocation {
            claims: self.revocation_page.claims(),
            unmaps: (chunks.len() < held).then_some(number),
        })
    }

    pub fn revoke_all(&self) -> Revocation {
        lock(&self.loans).pipe = None;
        self.revocation_page.revoked().fetch_add(1, SeqCst);
        Revocation { claims: self.revocation_page.claims(), unmaps: Some(u64::MAX) }
    }

    /// Whether it has left, and its GPU moves nothing any more.
    pub fn has_gone(&self) -> bool {
        self.left_at.get().is_some_and(|left_at| {
            left_at.elapsed() >= AFTERLIFE
                || self.fence_page.has_passed(&self.revocation_page.claims())
        })
    }

    /// Returns once nothing that was launched before the revocation moves any more.
    pub fn outwait(&self, Revocation { mut claims, unmaps }: Revocation) {
        let mut has_warned = false;
        wait_until(|waited| {
            if waited >= WORTH_A_WARNING && !std::mem::replace(&mut has_warned, true) {
                logging::warn!(
                    "a deregistration waits for the GPU of a peer on this host, whose copy cannot be \
                     stopped; if that peer is suspended, resume or end it"
                );
            }
            self.revocation_page.is_settled(&mut claims, &self.fence_page) || self.has_gone()
        });
        let has_unmapped = |number| {
            self.revocation_page.unmapped().load(SeqCst) >= number || self.left_at.get().is_some()
        };
        let overdue = lock(&self.loans).overdue;
        if let Some(number) = unmaps.filter(|_| has_unmapped(overdue)) {
            wait_until(|waited| has_unmapped(number) || waited >= UNMAPPING_TIMEOUT);
            lock(&self.loans).overdue = number;
        }
    }
}
