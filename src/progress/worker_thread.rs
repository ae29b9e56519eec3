//! What a worker's thread does: take turns, spin for a moment, and sleep.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::ProgressEngine;
use super::handover::{Effort, Runner, WakeSet};
use super::spin::Spin;
use crate::sys::time::Nanos;
use crate::sys::waker::WokenBy;

const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// While a caller has the worker. The longer its polls have gone on, the less likely they are to end.
const LONGEST_NAP_FOR_CALLER: Duration = Duration::from_millis(1);
/// Work that no descriptor announces is looked at this often, or more.
const LONGEST_NAP_WITH_WORK: Duration = Duration::from_millis(10);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// Returns once the engine closes, or the slot has a thread with a higher number.
pub(super) fn run(engine: &ProgressEngine, number: usize, thread: u64) {
    let (planes, slot) = (&engine.planes, &engine.planes.slots[number]);
    let (mut spin, mut nap, mut descriptors) =
        (Spin::new(Instant::now()), SHORTEST_NAP, Vec::new());
    while !engine.is_closing.load(Relaxed) && engine.pool.is_current(number, thread) {
        let (now, mut to_wake) = (Nanos::now(), WakeSet::default());
        let turn = (!engine.loans[number].is_running(now)).then(|| {
            planes.take_turn(number, Runner::Thread(thread), Effort::Full, now, &mut to_wake)
        });
        let Some(is_active) = turn.flatten() else {
            slot.thread.nap(nap);
            nap = (nap + nap / 2).min(LONGEST_NAP_FOR_CALLER);
            spin.on_active(Instant::now());
            continue;
        };
        planes.wake(to_wake);
        nap = SHORTEST_NAP;
        if is_active {
            spin.on_active(Instant::now());
            continue;
        }
        let now = Instant::now();
        let Some(idle) = (if engine.may_spin { spin.over(now) } else { Some(spin.idle(now)) })
        else {
            continue;
        };
        let limit = |has_work| match has_work {
            true => (idle / 8).clamp(SHORTEST_NAP, LONGEST_NAP_WITH_WORK),
            false => LONGEST_SLEEP,
        };
        match slot.sleep(&mut descriptors, limit) {
            WokenBy::Descriptor => spin.on_traffic(now, Instant::now()),
            WokenBy::Waker => spin.on_active(Instant::now()),
            WokenBy::Limit => spin.on_time_up(now, Instant::now()),
        }
    }
}
