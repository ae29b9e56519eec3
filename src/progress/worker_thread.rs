//! What a worker's thread does: take turns, spin for a moment, and sleep.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::ProgressEngine;
use super::handover::{Effort, Runner, WakeSet};
use super::naps::{self, Naps};
use super::spin::Spin;
use crate::sys::time::{Nanos, ThreadUsage};
use crate::sys::waker::WokenBy;

/// While a caller has the worker. The longer its polls have gone on, the less likely they are to end.
const LONGEST_NAP_FOR_CALLER: Duration = Duration::from_millis(1);

/// Returns once the engine closes, or the slot has a thread with a higher number.
pub(super) fn run(engine: &ProgressEngine, number: usize, thread: u64) {
    let (planes, slot) = (&engine.planes, &engine.planes.slots[number]);
    let (mut spin, mut nap, mut descriptors) =
        (Spin::new(Instant::now()), naps::SHORTEST, Vec::new());
    // The thread's usage at the start of a long spin that no nap has interrupted.
    let mut long_spin = None;
    let (mut naps, mut is_time_up) = (Naps::default(), false);
    while !engine.is_closing.load(Relaxed) && engine.pool.is_current(number, thread) {
        let (now, mut to_wake) = (Nanos::now(), WakeSet::default());
        let turn = (!engine.loans[number].is_running(now)).then(|| {
            planes.take_turn(number, Runner::Thread(thread), Effort::Full, now, &mut to_wake)
        });
        let Some(is_active) = turn.flatten() else {
            long_spin = None;
            slot.thread.nap(nap);
            nap = (nap + nap / 2).min(LONGEST_NAP_FOR_CALLER);
            spin.on_active(Instant::now());
            continue;
        };
        planes.wake(to_wake);
        nap = naps::SHORTEST;
        if std::mem::take(&mut is_time_up) {
            naps.on_time_up(is_active);
        }
        if is_active {
            naps.on_active();
            spin.on_active(Instant::now());
            continue;
        }
        let now = Instant::now();
        let Some(idle) = (if engine.may_spin { spin.over(now) } else { Some(spin.idle(now)) })
        else {
            continue;
        };
        if let Some(cpu_time) = long_spin.take().and_then(ThreadUsage::runnable_since) {
            spin.on_long_spin(now, cpu_time);
        }
        if naps.should_ignore_rails() && spin.is_crowded(now) {
            slot.thread.nap(naps::SPARING);
            continue;
        }
        let limit = |pending| naps.limit(pending, idle, spin.is_crowded(now));
        match slot.sleep(&mut descriptors, limit) {
            WokenBy::Descriptor => {
                naps.on_traffic();
                spin.on_traffic(now, Instant::now());
                long_spin = (engine.may_spin && spin.is_long()).then(ThreadUsage::now);
            }
            WokenBy::Waker => spin.on_active(Instant::now()),
            WokenBy::Limit => {
                is_time_up = true;
                spin.on_time_up(now, Instant::now());
            }
        }
    }
}
