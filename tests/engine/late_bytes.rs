//! A Slingshot NIC retries an operation for half a minute, whatever has been closed meanwhile.

use std::thread::sleep;
use std::time::Duration;

use slingrail::Operation::{Read, Write};
use slingrail::{Engine, Error, Operation, Transfer};

use crate::memory::engines;
use crate::read_only;
use crate::rig::Kind::{Gpu, Host, Vmm};
use crate::rig::sim::{self, ALL};
use crate::rig::{self, Area, KIB, MIB, Pair, Remote, assert_same, engine, eventually, warnings};

rig::tests![
    nothing_of_a_failed_write_lands { SIM_CXI_ERROR_DELAY_MS = "8000" },
    nothing_of_a_failed_read_lands { SIM_CXI_ERROR_DELAY_MS = "8000" },
    nothing_of_a_released_write_lands { SIM_CXI_ERROR_DELAY_MS = "8000" },
    nothing_lands_once_the_writers_engine_has_closed { SIM_CXI_ERROR_DELAY_MS = "8000" },
    a_failed_write_ends_as_soon_as_its_target_answers { SIM_CXI_ERROR_DELAY_MS = "8000" },
    nothing_of_an_unreachable_writer_lands_after_a_deregistration { SIM_CXI_ERROR_DELAY_MS = "8000" },
    a_late_retry_never_lands_on_what_was_reported_done { SIM_CXI_ERROR_DELAY_MS = "8000" },
    probes_that_an_outage_lost_do_not_fail_a_later_transfer { SIM_CXI_ERROR_DELAY_MS = "60000" },
    a_read_never_returns_what_was_written_after_a_deregistration,
    a_read_only_key_stays_so_when_keys_change,
    other_peers_go_on_while_keys_change,
    a_peer_that_has_left_costs_no_change_of_keys,
];

/// Longer than the NIC takes between two retries in these tests.
const NEXT_RETRY: Duration = Duration::from_millis(2500);

/// An engine that knows for how long this NIC retries.
fn initiator(retry_seconds: u32) -> Engine {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        format!("version = 1\nprovider = 'cxi'\nretry_seconds = {retry_seconds}"),
    )
    .unwrap();
    engine("a", &[("timeout", "1s"), ("profile", file.path().to_str().unwrap())])
}

fn key_changes() -> usize {
    rig::logged("INFO", "changing the keys")
}

/// Posts a transfer, and takes every link down once some of its bytes have arrived.
fn cut_off(pair: &Pair, operation: Operation) -> Transfer {
    pair.check(operation, &pair.whole());
    [&pair.here, &pair.there].into_iter().for_each(|area| drop(area.fill()));
    sim::set_rate(ALL, 4 * MIB);
    let before = sim::counters(ALL).rma_bytes_in;
    let transfer = pair.way.start(operation, &pair.here, None);
    eventually("it began", || sim::counters(ALL).rma_bytes_in > before);
    sim::set_link(ALL, false);
    sim::set_rate(ALL, 0);
    transfer
}

/// Uses the memory for something else, and brings the links back.
#[track_caller]
fn assert_still(buffer: &rig::Buffer, len: usize) {
    let reused = rig::pattern(7, len);
    buffer.write(0, &reused);
    sim::set_link(ALL, true);
    sleep(NEXT_RETRY);
    assert_same(&buffer.read(0, len), &reused);
}

fn nothing_of_a_failed_write_lands() {
    let (a, b) = (initiator(8), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), 16 * MIB);
    assert!(matches!(cut_off(&pair, Write).wait(), Err(Error::PeerLost { .. })));
    assert_still(&pair.there.buffer, 16 * MIB);
    pair.check_every_shape();
}

fn nothing_of_a_failed_read_lands() {
    let (a, b) = (initiator(8), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Host), 16 * MIB);
    assert!(matches!(cut_off(&pair, Read).wait(), Err(Error::PeerLost { .. })));
    assert_still(&pair.here.buffer, 16 * MIB);
}

fn nothing_of_a_released_write_lands() {
    let (a, b) = (initiator(8), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Gpu(1)), 16 * MIB);
    drop(cut_off(&pair, Write));
    assert_still(&pair.there.buffer, 16 * MIB);
}

fn nothing_lands_once_the_writers_engine_has_closed() {
    let (a, b) = (initiator(8), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), 16 * MIB);
    let transfer = cut_off(&pair, Write);
    drop(a);
    assert!(matches!(transfer.wait(), Err(Error::Closed)));
    assert_still(&pair.there.buffer, 16 * MIB);
}

/// Without that answer, it would outlast the test.
fn a_failed_write_ends_as_soon_as_its_target_answers() {
    let (a, b) = (initiator(600), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), 16 * MIB);
    let transfer = cut_off(&pair, Write);
    eventually("it was given up", || warnings("may yet retry") == 1);
    assert!(transfer.wait_for(Duration::from_secs(1)).is_pending());
    sim::set_link(ALL, true);
    assert!(transfer.wait().is_err());
    assert_still(&pair.there.buffer, 16 * MIB);
}

fn nothing_of_an_unreachable_writer_lands_after_a_deregistration() {
    let (a, b) = (initiator(600), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), 16 * MIB);
    let transfer = cut_off(&pair, Write);
    drop(pair.there.region);
    assert!(transfer.poll().is_pending(), "the deregistration should not have waited for the NIC");
    assert_still(&pair.there.buffer, 16 * MIB);
    assert!(transfer.wait().is_err());
}

fn a_late_retry_never_lands_on_what_was_reported_done() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "version = 1\nprovider = 'cxi'\nretry_seconds = 600").unwrap();
    let a = engine("a", &[("timeout", "5s"), ("profile", file.path().to_str().unwrap())]);
    let b = engine("b", &[]);
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(2)), MIB);
    pair.check(Write, &pair.whole());
    sim::set_link(0, false);
    pair.check(Write, &pair.whole());
    pair.check(Write, &pair.whole());
    sim::set_link(0, true);
    sleep(NEXT_RETRY);
    assert_same(&pair.there.bytes(), &pair.here.bytes());
    assert_eq!((warnings("may yet retry"), key_changes()), (1, 1));
}

fn probes_that_an_outage_lost_do_not_fail_a_later_transfer() {
    let (a, b) = (engine("a", &[("timeout", "5s")]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Host, Host), MIB);
    sim::set_link(ALL, false);
    let transfer = pair.way.start(Write, &pair.here, None);
    // By then every lane has sent its probe.
    let _ = transfer.wait_for(Duration::from_secs(4));
    drop(transfer);
    sim::set_link(ALL, true);
    pair.check(Write, &pair.whole());
}

fn a_read_never_returns_what_was_written_after_a_deregistration() {
    let (a, b) = engines();
    sim::set_rate(ALL, 2 * MIB);
    let Pair { way, here, there } = Pair::new(&a, &b, (Gpu(0), Gpu(1)), MIB);
    let (registered, before) = (there.fill(), sim::counters(ALL).rma_bytes_in);
    let transfer = way.start(Read, &here, None);
    eventually("it began", || sim::counters(ALL).rma_bytes_in > before);
    drop(there.region);
    there.buffer.write(0, &vec![0xee; MIB]);
    if transfer.wait().is_ok() {
        assert_same(&here.bytes(), &registered);
    }
    assert!(!here.bytes().windows(64).any(|bytes| bytes == [0xee; 64]));
}

fn other_peers_go_on_while_keys_change() {
    let (a, b) = engines();
    let pairs = [(Host, Host), (Gpu(0), Gpu(5))].map(|kinds| Pair::new(&a, &b, kinds, 3 * MIB));
    std::thread::scope(|scope| {
        let silent_writers = scope.spawn(|| {
            for _ in 0..4 {
                let (mut writer, there) = (Remote::start(64 * KIB), Area::new(&b, Host, 64 * KIB));
                writer.repeat(Write, &b, &there);
                eventually("it began", || there.buffer.read(0, 1) == [Remote::WRITTEN]);
                writer.suspend();
                drop(there);
            }
        });
        while !silent_writers.is_finished() {
            pairs.iter().for_each(Pair::check_every_shape);
        }
    });
    pairs.iter().for_each(Pair::check_every_shape);
    assert_eq!(key_changes(), 4);
}

fn a_read_only_key_stays_so_when_keys_change() {
    let (a, b) = engines();
    read_only::check_keys(&a, &b, Vmm(5), || ());
    read_only::check_keys(&a, &b, Gpu(5), || {
        let (mut writer, there) = (Remote::start(64 * KIB), Area::new(&b, Host, 64 * KIB));
        writer.repeat(Write, &b, &there);
        eventually("it began", || there.buffer.read(0, 1) == [Remote::WRITTEN]);
        writer.suspend();
        drop(there);
        assert_eq!(key_changes(), 1);
    });
}

fn a_peer_that_has_left_costs_no_change_of_keys() {
    let b = engine("b", &[]);
    for closes in [false, true] {
        let a = engine("a", &[]);
        let Pair { way, here, there } = Pair::new(&a, &b, (Host, Host), MIB);
        way.round_trip(&here);
        if closes {
            drop(a)
        } else {
            drop(way)
        }
        sleep(Duration::from_millis(200));
        drop(there);
    }
    assert_eq!(key_changes(), 0);
}
