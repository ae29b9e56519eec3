//! What the application's recent calls say about its next. It does no I/O.
//!
//! Threads race on this record freely: a wrong guess costs a nap or a wake-up, and nothing else.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

/// Calls that are closer than this, in nanoseconds, come from a caller that does nothing else.
const EAGER_GAP: u64 = 50_000;
const NOT_EAGER: u64 = u64::MAX;

pub(super) struct Callers {
    born: Instant,
    /// In nanoseconds since `born`: the last call, and since when the calls have been eager.
    last_call: AtomicU64,
    eager_since: AtomicU64,
    has_driven: AtomicBool,
}

impl Callers {
    pub fn new(now: Instant) -> Self {
        Self {
            born: now,
            last_call: AtomicU64::new(0),
            eager_since: AtomicU64::new(NOT_EAGER),
            has_driven: AtomicBool::new(false),
        }
    }

    fn stamp(&self, time: Instant) -> u64 {
        (time - self.born).as_nanos() as u64
    }

    fn follows_closely(&self, now: u64) -> bool {
        now.saturating_sub(self.last_call.load(Relaxed)) < EAGER_GAP
    }

    /// Records a call, and says whether it came hard on the heels of the last.
    pub fn on_call(&self, now: Instant) -> bool {
        let now = self.stamp(now);
        let is_eager = self.follows_closely(now);
        self.last_call.store(now, Relaxed);
        if !is_eager || self.eager_since.load(Relaxed) == NOT_EAGER {
            self.eager_since.store(if is_eager { now } else { NOT_EAGER }, Relaxed);
        }
        is_eager
    }

    /// A caller has taken turns until `now`.
    pub fn on_driven(&self, now: Instant) {
        self.last_call.store(self.stamp(now), Relaxed);
        self.has_driven.store(true, Relaxed);
    }

    /// Whether a caller has taken a turn since this was last asked.
    pub fn have_driven(&self) -> bool {
        self.has_driven.swap(false, Relaxed)
    }

    /// Work is being left undone, so the calls so far promise nothing.
    pub fn distrust(&self) {
        self.eager_since.store(NOT_EAGER, Relaxed);
    }

    /// For how long the calls have been eager.
    pub fn streak(&self, now: Instant) -> Option<Duration> {
        self.stamp(now).checked_sub(self.eager_since.load(Relaxed)).map(Duration::from_nanos)
    }

    pub fn are_eager(&self, now: Instant) -> bool {
        self.eager_since.load(Relaxed) != NOT_EAGER && self.follows_closely(self.stamp(now))
    }
}
