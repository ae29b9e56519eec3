//! Regions that no transfer may write. `gpu` and `late_bytes` run these checks on GPU memory.

use std::sync::Arc;

use slingrail::Operation::{Read, Write};
use slingrail::{Engine, Error, HostBuffer};

use crate::rig::Kind::{self, Host};
use crate::rig::{
    self, Area, Buffer, KIB, MIB, Pair, Piece, Way, assert_refused, assert_same, engine, scattered,
};

rig::tests![
    they_are_read_as_directly_as_others_and_no_write_is_prepared,
    the_owner_refuses_a_write_whatever_the_metadata_says,
    the_keys_alone_refuse_a_write,
];

const SIZE: usize = MIB;

/// One byte, a long piece, pages, and pieces that are packed.
fn shapes() -> [Vec<Piece>; 4] {
    [vec![(9, 0, 1)], vec![(3, 11, SIZE - 20)], scattered(30, 32 * KIB), scattered(700, 200)]
}

/// Changes the record of a region's metadata, and gives that a right checksum.
fn altered(mut blob: Vec<u8>, change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    blob.truncate(blob.len() - 4);
    change(&mut blob);
    blob.extend(crc32fast::hash(&blob).to_le_bytes());
    blob
}

/// The flag is the record's last byte.
pub fn claimed_writable(metadata: Vec<u8>) -> Vec<u8> {
    altered(metadata, |record| assert_eq!(record.last_mut().map(std::mem::take), Some(1)))
}

fn they_are_read_as_directly_as_others_and_no_write_is_prepared() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let (memory, warnings) = (Arc::new(HostBuffer::new(SIZE).unwrap()), rig::warnings(""));
    let region = b.register_read_only(memory.clone()).unwrap();
    let there = Area { region, buffer: Buffer::Host(memory) };
    let pair = Pair::of(&a, &b, Area::new(&a, Host, SIZE), there);
    assert!(pair.there.region.is_read_only() && pair.way.remote.is_read_only());
    assert_eq!(pair.there.region.path(), pair.here.region.path());
    let (back, ordinary) = (Way::new(&b, &a, &pair.here), Pair::new(&b, &b, (Host, Host), SIZE));
    assert!(!pair.here.region.is_read_only() && !back.remote.is_read_only());

    let bytes = pair.there.fill();
    back.run(Write, &pair.there, &pair.whole()).unwrap();
    assert_same(&pair.here.bytes(), &bytes);
    ordinary.check(Write, &pair.whole());
    assert_eq!(back.peer.counters().packed_bytes, ordinary.way.peer.counters().packed_bytes);
    for pieces in shapes() {
        pair.check(Read, &pieces);
        assert_refused(pair.way.try_prepare(Write, &pair.here, &pieces), &["read-only", "\"b\""]);
        assert_refused(back.try_prepare(Read, &pair.there, &pieces), &["read-only", "our region"]);
    }
    assert_eq!(pair.way.peer.counters().staged_bytes + back.peer.counters().staged_bytes, 0);
    assert_eq!(rig::warnings(""), warnings);
    assert!(Area::read_only(&a, pair.here.buffer.clone(), 0, 0).region.is_read_only());
}

/// Registers the same part of a larger buffer twice, and writes through both regions.
pub fn check_each_keeps_its_rights(a: &Engine, b: &Engine, (near, far): (Kind, Kind)) {
    let buffer = Buffer::new(far, 4 * SIZE);
    let writable = || Area::within(b, buffer.clone(), SIZE + SIZE / 2, SIZE);
    // Whichever comes first, it must not lend the other its registration or its mapping.
    let first = rig::random().bool().then(writable);
    let there = Area::read_only(b, buffer.clone(), SIZE + SIZE / 2, SIZE);
    let twin = Pair::of(a, b, Area::new(a, near, SIZE), first.unwrap_or_else(writable));
    let way = Way::load(a, &b.metadata(), &claimed_writable(there.region.metadata()));
    assert!(!way.remote.is_read_only());
    let pair = Pair { way, here: Area::new(a, near, SIZE), there };
    pair.check(Read, &pair.whole());
    twin.check(Write, &twin.whole());

    let (before, _) = (pair.there.fill(), pair.here.fill());
    let writes = shapes().map(|pieces| pair.way.prepare(Write, &pair.here, &pieces));
    writes.iter().for_each(|write| write.post(Some(b"never")).unwrap());
    for write in writes {
        let result = write.wait();
        assert!(matches!(result, Err(Error::Refused { .. })), "{near:?} to {far:?}: {result:?}");
        assert_refused(result, &["read-only"]);
    }
    assert_same(&pair.there.bytes(), &before);
    assert!(b.notifications().is_empty());
    pair.check(Read, &pair.whole());
    twin.check(Write, &twin.whole());
}

fn the_owner_refuses_a_write_whatever_the_metadata_says() {
    check_each_keeps_its_rights(&engine("a", &[]), &engine("b", &[]), (Host, Host));
}

/// Writes with a read-only region's keys, under the id of a region for which a lease is given.
pub fn check_keys(a: &Engine, b: &Engine, far: Kind, meanwhile: impl FnOnce()) {
    let buffer = Buffer::new(far, 4 * SIZE);
    let other = Area::within(b, buffer.clone(), 2 * SIZE, SIZE);
    let there = Area::read_only(b, buffer, 0, SIZE);
    // The magic and the version are followed by two varints: the instance, and the id.
    let id_end = |blob: &[u8]| (5..).filter(|&at| blob[at] < 0x80).nth(1).unwrap();
    let donor = other.region.metadata();
    let forged = altered(claimed_writable(there.region.metadata()), |record| {
        record.splice(..=id_end(record), donor[..=id_end(&donor)].iter().copied());
    });
    let (here, way) = (Area::new(a, Host, SIZE), Way::load(a, &b.metadata(), &forged));
    let (before, _) = (there.fill(), here.fill());
    meanwhile();
    // Where writes go by messages, it lands in the other region. On tcp it is tried until the timeout.
    let _ = way.run(Write, &here, &[(0, 0, SIZE)]);
    assert_same(&there.bytes(), &before);
}

fn the_keys_alone_refuse_a_write() {
    check_keys(&engine("a", &[("timeout", "500ms")]), &engine("b", &[]), Host, || ());
}
