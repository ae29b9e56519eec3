//! Runs the schedules.

use std::panic::catch_unwind;

use super::model::Occurrences;
use super::network::{Defect, Medium};
use super::schedule;

const SCHEDULES_OF_EACH_KIND: u64 = 400;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|value| value.parse().expect(variable))
}

/// `expected` names what the schedules have to bring about, besides what all kinds do.
fn run(kind: Medium, expected: &[&str]) {
    if let Some(seed) = number("SEED") {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG);
        let log = log.with_test_writer().without_time().with_target(false).finish();
        tracing::subscriber::with_default(log, || schedule::run(kind, seed, None));
        return;
    }
    let (mut total, mut failed) = (Occurrences::new(), Vec::new());
    for seed in 0..number("SCHEDULES").unwrap_or(SCHEDULES_OF_EACH_KIND) {
        let tally = catch_unwind(|| schedule::run(kind, seed, None));
        for (what, times) in tally.inspect_err(|_| failed.push(seed)).unwrap_or_default() {
            *total.entry(what).or_default() += times;
        }
        if failed.len() == 5 {
            break;
        }
    }
    println!("{kind:?}: {total:?}");
    assert!(failed.is_empty(), "the schedules {failed:?} failed; SEED=<number> reruns one");
    let always = [
        "done",
        "cancelled",
        "refused",
        "lost",
        "full",
        "notes",
        "packed bytes",
        "staged bytes",
        "fast requests",
    ];
    for what in always.iter().chain(expected) {
        assert!(total.get(what) >= Some(&20), "the schedules hardly reach {what:?}");
    }
}

#[test]
fn on_connections() {
    run(Medium::Connected, &["retries", "failovers"]);
}

#[test]
fn on_datagrams_that_are_retried() {
    run(
        Medium::Slingshot,
        &["retries", "failovers", "settlements", "abandoned operations", "key changes"],
    );
}

#[test]
fn on_leased_datagrams() {
    run(Medium::Leased, &["retries", "failovers", "settlements"]);
}

#[test]
fn within_a_host() {
    run(Medium::Host, &[]);
}

#[test]
fn a_seed_always_gives_the_same_schedule() {
    for seed in 0..10 {
        let run = || schedule::run(Medium::Connected, seed, None);
        assert_eq!(run(), run());
    }
}

#[test]
fn the_model_notices_a_rail_that_breaks_its_contract() {
    for (kind, defect, symptom) in [
        (Medium::Slingshot, Defect::CompletesUndelivered, "done but not delivered"),
        (Medium::Slingshot, Defect::RetriesUnderOldKeys, "moved"),
        (Medium::Connected, Defect::MovesAfterClose, "moved"),
        (Medium::Connected, Defect::NeverReportsAfterClose, "hangs"),
    ] {
        let complains = |seed| {
            catch_unwind(|| schedule::run(kind, seed, Some(defect))).is_err_and(|panic| {
                panic.downcast_ref::<String>().is_some_and(|text| text.contains(symptom))
            })
        };
        assert!((0..SCHEDULES_OF_EACH_KIND).any(complains), "{defect:?} went unnoticed");
    }
}
