//! What a worker's thread does: take turns, spin for a moment, and sleep.
//!
//! A caller that polls without pause does the work itself while the thread stays out of its way,
//! which spares a core and every hand-over.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::progress::{HOME, ProgressEngine, WakeSet};
use super::slot::Effort;
use super::spin::Spin;
use crate::sys::waker::WokenBy;

const SHORTEST_NAP: Duration = Duration::from_micros(50);
pub(super) const LONGEST_NAP_FOR_CALLER: Duration = Duration::from_millis(1);
/// Work that no descriptor announces is looked at this often, or more.
const LONGEST_NAP_WITH_WORK: Duration = Duration::from_millis(10);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub(super) fn run(
    progress: &ProgressEngine,
    number: usize,
    may_spin: bool,
    is_closing: &AtomicBool,
) {
    let (slot, mut spin, mut descriptors) =
        (&progress.slots[number], Spin::new(Instant::now()), Vec::new());
    while !is_closing.load(Relaxed) {
        let now = Instant::now();
        let Some(active) =
            (!slot.callers.are_eager(now)).then(|| turn(progress, number, now)).flatten()
        else {
            stand_back(progress, number, now);
            spin.on_active(Instant::now());
            continue;
        };
        if active {
            spin.on_active(Instant::now());
            continue;
        }
        let Some(idle) = (if may_spin { spin.over(now) } else { Some(spin.idle(now)) }) else {
            continue;
        };
        let limit = |has_work| {
            let wanted = match has_work {
                true => (idle / 8).clamp(SHORTEST_NAP, LONGEST_NAP_WITH_WORK),
                false => LONGEST_SLEEP,
            };
            match number {
                HOME if progress.has_event() => Duration::ZERO,
                HOME => wanted.min(progress.time_limit(now)),
                _ => wanted,
            }
        };
        match slot.sleep(&mut descriptors, limit) {
            WokenBy::Descriptor => spin.on_traffic(now, Instant::now()),
            WokenBy::Waker => spin.on_active(Instant::now()),
            WokenBy::Limit => spin.on_time_up(now, Instant::now()),
        }
    }
}

fn turn(progress: &ProgressEngine, number: usize, now: Instant) -> Option<bool> {
    let (active, WakeSet(slots)) = progress.take_turn(number, Effort::Full, now)?;
    progress.wake(WakeSet(slots & !(1 << number)));
    Some(active)
}

/// Leaves the seat to a caller for a while. The longer its calls have gone on, the less likely they
/// are to end now.
fn stand_back(progress: &ProgressEngine, number: usize, now: Instant) {
    let (slot, callers) = (&progress.slots[number], &progress.slots[number].callers);
    let nap = callers.streak(now).unwrap_or_default() / 2;
    slot.nap(nap.clamp(SHORTEST_NAP, LONGEST_NAP_FOR_CALLER));
    // A caller can be eager without ever polling, if all it does is post.
    let now = Instant::now();
    if callers.are_eager(now) && !callers.have_driven() && turn(progress, number, now) == Some(true)
    {
        callers.distrust();
    }
}
