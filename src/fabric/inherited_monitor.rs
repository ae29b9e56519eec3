//! Keeps a forked child from using its parent's memory monitor.
//!
//! libfabric has one monitor for all domains, and assumes that it still runs in a child. But its
//! descriptor watches the parent's memory, so the child's MR cache would keep stale registrations.
//! With the descriptor disabled, libfabric registers without caching.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::sync::Mutex;

use crate::sys::descriptors::{self, Identity};
use crate::sys::fork;
use crate::sys::sync::lock;

const MONITORS: [&str; 2] = ["anon_inode:[userfaultfd]", super::monitor::KDREG2];

/// The monitors' descriptors, with the fork generation that opened each. Lock only with forks delayed.
static KNOWN: Mutex<BTreeMap<RawFd, (Identity, u64)>> = Mutex::new(BTreeMap::new());

/// Runs `open`, which opens a domain with a registration cache, and may start the monitor.
pub(super) fn guarding<T>(open: impl FnOnce() -> T) -> T {
    guarding_any_of(&MONITORS, open)
}

fn guarding_any_of<T>(names: &[&str], open: impl FnOnce() -> T) -> T {
    let _delay = fork::delay();
    let before = descriptors::named(names);
    lock(&KNOWN).retain(|descriptor, (identity, generation)| {
        let is_open = before.get(descriptor) == Some(identity);
        if is_open && *generation != fork::generation() {
            descriptors::disable(*descriptor);
        }
        is_open && *generation == fork::generation()
    });
    let opened = open();
    let new = descriptors::named(names).into_iter().filter(|(it, _)| !before.contains_key(it));
    lock(&KNOWN).extend(new.map(|(it, identity)| (it, (identity, fork::generation()))));
    opened
}

#[test]
fn only_a_child_loses_the_monitor_and_only_the_one_that_a_domain_opened() {
    use std::fs::File;
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().canonicalize().unwrap();
    let names = [path.to_str().unwrap()];
    let monitor = guarding_any_of(&names, || File::open(&path).unwrap());
    let works = |file: &File| guarding_any_of(&names, || file.metadata().unwrap().is_file());
    assert!(fork::tests::holds_in_child(|| !works(&monitor) && works(file.as_file())));
    assert!(works(&monitor));
}
