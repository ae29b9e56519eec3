//! How long a worker's thread sleeps before it looks for work that no descriptor signals. No I/O.

use std::time::Duration;

use super::handover::Pending;

pub(super) const SHORTEST: Duration = Duration::from_micros(50);
/// The shortest where other threads want the CPU, or the rails have been signalling all that happens.
pub(super) const SPARING: Duration = Duration::from_millis(1);
const LONGEST: Duration = Duration::from_millis(10);
const WITH_NO_WORK: Duration = Duration::from_secs(1);
/// On a slow link, short naps after every packet would take more CPU time than the bytes do.
const MOST_VAIN_NAPS: u32 = 64;
/// More wake-ups than this with no completion mean that a long message is arriving packet by packet.
const MOST_VAIN_WAKES: u32 = 8;

#[derive(Default)]
pub(super) struct Naps {
    /// The naps in a row that have run their time and found nothing.
    vain: u32,
    /// The sleeps in a row that a rail has ended while work was pending, with nothing found.
    vain_wakes: u32,
    is_woken_in_vain: bool,
    has_work: bool,
}

impl Naps {
    /// The next sleep's limit, when nothing has happened for `idle`.
    pub fn limit(&mut self, pending: Pending, idle: Duration, is_crowded: bool) -> Duration {
        self.has_work = pending != Pending::Nothing;
        let is_signalled = pending == Pending::Traffic && self.vain >= MOST_VAIN_NAPS;
        let shortest = if is_crowded || is_signalled { SPARING } else { SHORTEST };
        if self.has_work { (idle / 8).clamp(shortest, LONGEST) } else { WITH_NO_WORK }
    }

    /// The last sleep has reached its limit, and a turn has followed.
    pub fn on_time_up(&mut self, has_found_work: bool) {
        self.vain = if has_found_work { 0 } else { self.vain.saturating_add(self.has_work.into()) };
    }

    /// A rail has ended the last sleep. With no work pending, that was a peer's RMA, which a
    /// software provider serves without a completion.
    pub fn on_traffic(&mut self) {
        self.vain_wakes = if self.has_work { self.vain_wakes.saturating_add(1) } else { 0 };
        self.is_woken_in_vain = true;
    }

    pub fn on_active(&mut self) {
        self.vain_wakes = 0;
    }

    /// Whether one nap should let packets gather, since a wake-up for each takes a whole CPU.
    pub fn should_ignore_rails(&mut self) -> bool {
        std::mem::take(&mut self.is_woken_in_vain) && self.vain_wakes > MOST_VAIN_WAKES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_lengthen_only_for_traffic_and_only_while_they_find_nothing() {
        let mut naps = Naps::default();
        let mut nap = |pending, has_found_work| {
            let limit = naps.limit(pending, Duration::ZERO, false);
            naps.on_time_up(has_found_work);
            limit
        };
        assert!((0..1000).all(|_| nap(Pending::Nothing, false) == WITH_NO_WORK));
        assert!((0..MOST_VAIN_NAPS).all(|_| nap(Pending::Traffic, false) == SHORTEST));
        assert_eq!(nap(Pending::Polled, false), SHORTEST);
        assert_eq!(nap(Pending::Traffic, true), SPARING);
        assert_eq!(nap(Pending::Traffic, false), SHORTEST);
    }

    #[test]
    fn rails_are_ignored_only_amid_a_long_message_and_never_by_a_mere_target() {
        let wake = |naps: &mut Naps, pending| {
            naps.limit(pending, Duration::ZERO, true);
            naps.on_traffic();
            naps.should_ignore_rails()
        };
        let mut naps = Naps::default();
        assert!((0..1000).all(|_| !wake(&mut naps, Pending::Nothing)));
        assert!((0..MOST_VAIN_WAKES).all(|_| !wake(&mut naps, Pending::Traffic)));
        assert!(wake(&mut naps, Pending::Traffic) && !naps.should_ignore_rails());
        naps.on_active();
        assert!(!wake(&mut naps, Pending::Traffic));
    }
}
