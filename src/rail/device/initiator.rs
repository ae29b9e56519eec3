//! The exporter's state for one importer: the chunks exported to it, and their revocation.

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
const DEAD_PEER_GRACE: Duration = Duration::from_secs(1);
/// How long a deregistration waits for an importer to unmap. Freeing earlier is undefined, though
/// in practice the memory merely stays allocated until the unmap.
const UNMAPPING_TIMEOUT: Duration = Duration::from_millis(250);
const WARN_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Exports {
    /// For each region, the base addresses of its exported chunks.
    regions: FxHashMap<u64, FxHashSet<usize>>,
    /// By base address: the chunk's id, and how many exported regions lie in it.
    chunks: FxHashMap<usize, (u64, usize)>,
    last_id: u64,
    /// Carries revoked region ids. Closed if it fills up, which makes the importer unmap everything.
    pipe: Option<File>,
    /// The last revocation whose unmapping was awaited. While it is not done, no later one is awaited.
    overdue: u64,
}

pub(super) struct RemoteInitiator {
    pub is_this_process: bool,
    pub disconnected_at: OnceLock<Instant>,
    fence_page: FencePage,
    revocation_page: RevocationPage,
    exports: Mutex<Exports>,
}

/// A revocation that has yet to take effect.
pub(super) struct Revocation {
    claims: Claims,
    /// The revocation's sequence number, if the importer has something to unmap.
    unmaps: Option<u64>,
}

impl RemoteInitiator {
    pub fn new(
        [fence_page, revocation_page, pipe]: [OwnedFd; 3],
        is_this_process: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            is_this_process,
            disconnected_at: OnceLock::new(),
            fence_page: FencePage::open(fence_page.into())?,
            revocation_page: RevocationPage::open(&revocation_page.into())?,
            exports: Mutex::new(Exports { pipe: Some(pipe.into()), ..Exports::default() }),
        })
    }

    pub fn has_exported(&self, base: usize) -> bool {
        lock(&self.exports).chunks.contains_key(&base)
    }

    /// Records an export and gives the chunk's id. An exported chunk is still registered, so its
    /// base address still names the same memory.
    pub fn record_export(&self, region: u64, base: usize) -> u64 {
        let Exports { regions, chunks, last_id, .. } = &mut *lock(&self.exports);
        let (id, users) = chunks.entry(base).or_insert_with(|| {
            *last_id += 1;
            (*last_id, 0)
        });
        *users += usize::from(regions.entry(region).or_default().insert(base));
        *id
    }

    /// `None` if the region was never exported to this importer.
    pub fn revoke(&self, region: u64) -> Option<Revocation> {
        let Exports { regions, chunks, pipe, .. } = &mut *lock(&self.exports);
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
        lock(&self.exports).pipe = None;
        self.revocation_page.revoked().fetch_add(1, SeqCst);
        Revocation { claims: self.revocation_page.claims(), unmaps: Some(u64::MAX) }
    }

    /// Whether the importer has disconnected and its GPU copies have ended.
    pub fn has_gone(&self) -> bool {
        self.disconnected_at.get().is_some_and(|disconnected_at| {
            disconnected_at.elapsed() >= DEAD_PEER_GRACE
                || self.fence_page.has_passed(&self.revocation_page.claims())
        })
    }

    /// Returns once every launch from before the revocation has ended.
    pub fn wait_for(&self, Revocation { mut claims, unmaps }: Revocation) {
        let mut has_warned = false;
        wait_until(|waited| {
            if waited >= WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
                logging::warn!(
                    "a deregistration waits for the GPU of a peer on this host, whose copy cannot be \
                     stopped; if that peer is suspended, resume or end it"
                );
            }
            self.revocation_page.is_settled(&mut claims, &self.fence_page) || self.has_gone()
        });
        let has_unmapped = |number| {
            self.revocation_page.unmapped().load(SeqCst) >= number
                || self.disconnected_at.get().is_some()
        };
        let overdue = lock(&self.exports).overdue;
        if let Some(number) = unmaps.filter(|_| has_unmapped(overdue)) {
            wait_until(|waited| has_unmapped(number) || waited >= UNMAPPING_TIMEOUT);
            lock(&self.exports).overdue = number;
        }
    }
}
