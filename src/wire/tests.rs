use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn engine() -> EngineMetadata {
    let rail = RailAddress {
        provider: "cxi".into(),
        network: "VNI 7".into(),
        endpoint: vec![1, 2],
        token: 3,
        message_bytes: 4096,
        nic: 5,
        express: true,
        stack: 6,
        listen_addresses: vec![ListenAddress {
            at: ([10, 0, 0, 1], 9).into(),
            kind: ListenKind::Standby,
        }],
    };
    EngineMetadata {
        name: "a".into(),
        instance: 1,
        secret: 2,
        notification_limit: 4096,
        rails: vec![rail],
    }
}

fn region() -> RegionMetadata {
    let keys = vec![RemoteKey { key: 5, origin: 0 }, RemoteKey { key: 6, origin: 9 }];
    RegionMetadata {
        instance: 1,
        id: 2,
        address: 4096,
        kind: RegionKind::Gpu { may_stage: true, may_map: false },
        near: 2,
        rails: 2,
        bounce_pools: 7,
        segment_bounds: vec![10, 30],
        keys,
        is_read_only: true,
    }
}

fn decode_record<M: Metadata>(record: &[u8]) -> Result<M, WireError> {
    let mut blob = [&M::MAGIC[..], &[VERSION], record].concat();
    blob.extend(crc32fast::hash(&blob).to_le_bytes());
    M::decode(&blob)
}

fn bodies(wide: u64, narrow: u32) -> Vec<Body> {
    let at = Position { note: wide, offset: narrow };
    let active_message = ActiveMessage {
        operation: wide,
        region: wide,
        segment: narrow,
        rows: narrow,
        poll_gaps: narrow,
    };
    let target = Some(RmaTarget { endpoint: [narrow as u8; 16], mask: narrow });
    let replies = [
        Reply::Answer { lane: narrow as u8, generation: narrow, target },
        Reply::Grant { region: wide, number: narrow, is_read_only: true },
        Reply::Revoke { region: wide },
        Reply::Completed { operation: wide, refusal: Some(Refusal::Overloaded) },
        Reply::Ack(Ack { next: at, room: wide, nack: Some((Nack::Full, narrow)) }),
        Reply::Stale,
        Reply::WrongSecret,
        Reply::Gathered { operation: wide, at: RemoteKey { key: wide, origin: wide } },
        Reply::Fetched { operation: wide },
        Reply::Repeat { operation: wide, poll_gaps: narrow },
        Reply::Busy,
        Reply::WrittenAndNotified { operation: wide },
        Reply::Notified { operation: wide, had_room: true },
    ];
    let requests = [
        Body::Probe { lane: narrow as u8, abandoned: Some(narrow) },
        Body::Lease { region: wide, number: narrow },
        Body::Release { region: wide, number: narrow },
        Body::Write(active_message),
        Body::Read(active_message),
        Body::Note(Fragment { at, total: narrow, held: narrow, attempt: narrow }),
        Body::Offer(active_message),
        Body::Gather(active_message),
        Body::BounceDone { operation: wide },
        Body::Notify { operation: wide },
    ];
    requests.into_iter().chain(replies.map(Body::Reply)).collect()
}

fn round_trips(wide: u64, narrow: u32) -> bool {
    bodies(wide, narrow).into_iter().all(|body| {
        let head = Head { secret: wide, sender: !wide, epoch: wide / 3, body };
        Head::decode(&[&head.encode()[..], b"tail"].concat()) == Ok((head, &b"tail"[..]))
    })
}

#[test]
fn the_largest_heads_fit() {
    assert!(round_trips(u64::MAX, u32::MAX));
    let target = Some(RmaTarget { endpoint: [u8::MAX; 16], mask: u32::MAX });
    let source = Source { at: RemoteKey { key: u64::MAX, origin: (1 << 62) - 1 }, target };
    assert_eq!(Source::decode(&source.encode()), Some(source));
}

/// A change here breaks peers of the last release, and needs a new version.
#[test]
fn version_4_keeps_its_bytes() {
    let without_crc = |blob: Vec<u8>| blob[..blob.len() - 4].to_vec();
    assert_eq!(
        without_crc(engine().encode()),
        b"SLRe\x04\x01a\x01\x02\x80\x20\x01\x03cxi\x05VNI 7\x02\x01\x02\x03\x80\x20\x05\x01\
          \x06\x01\x00\x0a\x00\x00\x01\x09\x01"
    );
    assert_eq!(
        without_crc(region().encode()),
        b"SLRr\x04\x01\x02\x80\x20\x01\x01\x00\x02\x02\x07\x02\x0a\x1e\x02\x05\x00\x06\x09\x01"
    );
    let encoded: Vec<_> = bodies(9, 8)
        .into_iter()
        .map(|body| Head { secret: 1, sender: 2, epoch: 3, body }.encode())
        .collect();
    assert_eq!(
        encoded[0][..25],
        [[4].as_slice(), &1u64.to_le_bytes(), &2u64.to_le_bytes(), &3u64.to_le_bytes()].concat()
    );
    let bodies: [&[u8]; 23] = [
        &[0, 8, 1, 8],
        &[1, 9, 8],
        &[2, 9, 8],
        &[3, 9, 9, 8, 8, 8],
        &[4, 9, 9, 8, 8, 8],
        &[5, 9, 8, 8, 8, 8],
        &[7, 9, 9, 8, 8, 8],
        &[8, 9, 9, 8, 8, 8],
        &[9, 9],
        &[10, 9],
        &[&[6, 0, 8, 8, 1][..], &[8; 17]].concat(),
        &[6, 1, 9, 8, 1],
        &[6, 2, 9],
        &[6, 3, 9, 1, 4],
        &[6, 4, 9, 8, 9, 1, 1, 8],
        &[6, 5],
        &[6, 6],
        &[6, 7, 9, 9, 9],
        &[6, 8, 9],
        &[6, 9, 9, 8],
        &[6, 10],
        &[6, 11, 9],
        &[6, 12, 9, 1],
    ];
    for (head, body) in encoded.iter().zip(bodies) {
        assert_eq!(head[25..][..body.len() + 1], [body, &[0]].concat());
    }
}

#[test]
fn every_truncation_and_flipped_bit_of_metadata_is_noticed() {
    fn check<M: Metadata + PartialEq + std::fmt::Debug>(metadata: M) {
        let blob = metadata.encode();
        assert_eq!(M::decode(&blob), Ok(metadata));
        assert!(M::decode(&[&blob[..], &[0]].concat()).is_err());
        for at in 0..blob.len() {
            assert!(M::decode(&blob[..at]).is_err());
            for bit in 0..8 {
                let mut altered = blob.clone();
                altered[at] ^= 1 << bit;
                assert!(M::decode(&altered).is_err());
            }
        }
    }
    check(engine());
    check(region());
}

#[test]
fn engines_beyond_the_limits_are_refused() {
    let rail = engine().rails.remove(0);
    let crowded = RailAddress {
        listen_addresses: vec![rail.listen_addresses[0]; MAX_LISTEN_ADDRESSES + 1],
        ..rail.clone()
    };
    let tiny = RailAddress { message_bytes: MIN_MESSAGE_BYTES - 1, ..rail.clone() };
    for unsound in [
        EngineMetadata { name: "a".repeat(MAX_NAME_BYTES + 1), ..engine() },
        EngineMetadata { rails: vec![rail; MAX_RAILS + 1], ..engine() },
        EngineMetadata { rails: vec![tiny], ..engine() },
        EngineMetadata { rails: vec![crowded], ..engine() },
    ] {
        assert_eq!(EngineMetadata::decode(&unsound.encode()), Err(WireError::Damaged));
    }
}

#[test]
fn lengths_beyond_the_input_are_refused() {
    let huge = [0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
    let segment_bounds = [&[1, 2, 3, 0, 1, 1, 0][..], &huge].concat();
    assert_eq!(decode_record::<RegionMetadata>(&segment_bounds), Err(WireError::Damaged));
    assert_eq!(decode_record::<EngineMetadata>(&huge), Err(WireError::Damaged));
    assert!(read_table(&vec![0; table_bytes(MAX_ROWS + 1)], MAX_ROWS as u32 + 1).is_none());
    assert_eq!(
        (decode_note(vec![0]), decode_note([&b"a\x02\x00"[..], &[0; 8]].concat())),
        (None, None)
    );
    assert_eq!(Head::decode(&[VERSION; HEAD_BYTES - 1]), Err(WireError::Damaged));
}

#[test]
fn another_version_or_kind_is_named() {
    let mut blob = engine().encode();
    assert!(matches!(RegionMetadata::decode(&blob), Err(WireError::Foreign(_))));
    blob[4] = 5;
    assert_eq!(EngineMetadata::decode(&blob), Err(WireError::Version(5)));
    assert_eq!(Head::decode(&[2; HEAD_BYTES]), Err(WireError::Version(2)));
}

#[test]
fn earlier_versions_and_this_one_refuse_each_other_by_name() {
    let of_version_1 =
        b"SLRe\x01\x01a\x01\x02\x01\x80\x20\x01\x03cxi\x05VNI 7\x02\x01\x02\x03\x80\x20";
    let blob = [&of_version_1[..], &crc32fast::hash(of_version_1).to_le_bytes()].concat();
    let message = EngineMetadata::decode(&blob).unwrap_err().to_string();
    assert!(message.contains("wire version 1") && message.contains("speaks version 4"));
    // Earlier releases check and report the version in this byte.
    assert_eq!([engine().encode()[4], region().encode()[4]], [4, 4]);
}

#[test]
fn regions_that_contradict_themselves_are_refused() {
    for unsound in [
        RegionMetadata { segment_bounds: vec![30, 10], ..region() },
        RegionMetadata { segment_bounds: vec![0, 10], ..region() },
        RegionMetadata { segment_bounds: vec![10, u64::MAX], ..region() },
        RegionMetadata { address: u64::MAX, ..region() },
        RegionMetadata { rails: 3, ..region() },
    ] {
        assert_eq!(RegionMetadata::decode(&unsound.encode()), Err(WireError::Damaged));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn heads_round_trip(wide: u64, narrow: u32) {
        prop_assert!(round_trips(wide, narrow));
    }

    #[test]
    fn tables_round_trip_and_short_ones_are_refused(rows in vec(any::<(u64, u32)>(), 1..50)) {
        let mut table = vec![0xff; table_bytes(rows.len())];
        write_table(&mut table, rows.iter().copied());
        let (read, rest) = read_table(&table, rows.len() as u32).unwrap();
        prop_assert_eq!((read.collect::<Vec<_>>(), rest.len()), (rows.clone(), 0));
        prop_assert!(read_table(&table[1..], rows.len() as u32).is_none());
    }

    #[test]
    fn lists_of_regions_round_trip_in_the_smallest_messages(regions in vec(any::<u64>(), 0..400)) {
        let lists: Vec<_> = write_regions(&regions).collect();
        prop_assert!(lists.iter().all(|(_, tail)| HEAD_BYTES + tail.len() <= MIN_MESSAGE_BYTES as usize));
        let read: Vec<_> = lists.iter().flat_map(|(first, tail)| read_regions(*first, tail)).collect();
        prop_assert_eq!(read, regions);
    }

    #[test]
    fn notes_round_trip(sender: String, message: Vec<u8>) {
        prop_assert_eq!(decode_note(encode_note(&sender, &message)), Some((sender, message, None)));
    }

    #[test]
    fn engines_round_trip(
        name: String,
        listen_address: (std::net::IpAddr, u16),
        (instance, secret, notification_limit) in any::<(u64, u64, u64)>(),
        rails in vec((any::<(String, String, Vec<u8>, u64, u8, bool)>(), MIN_MESSAGE_BYTES..), 0..=MAX_RAILS),
    ) {
        let rail = |((provider, network, endpoint, token, nic, express), message_bytes)| {
            let listen_addresses = vec![ListenAddress { at: (listen_address.0, listen_address.1).into(), kind: if express { ListenKind::Advertised } else { ListenKind::Rail } }];
            RailAddress { provider, network, endpoint, token, message_bytes, nic, express, stack: !token, listen_addresses }
        };
        let rails = rails.into_iter().map(rail).collect();
        let engine = EngineMetadata { name, instance, secret, notification_limit, rails };
        prop_assert_eq!(EngineMetadata::decode(&engine.encode()), Ok(engine));
    }

    #[test]
    fn regions_round_trip(
        (instance, id, near, rails, key) in any::<(u64, u64, u64, u64, u64)>(),
        address in 0..1u64 << 62,
        segment_bounds in proptest::collection::btree_set(1..1u64 << 62, 1..9),
    ) {
        let on_each_rail = |&origin| vec![RemoteKey { key, origin }; rails.count_ones() as usize];
        let (keys, segment_bounds) = (segment_bounds.iter().flat_map(on_each_rail).collect(), segment_bounds.into_iter().collect());
        let region = RegionMetadata { instance, id, address, near, rails, segment_bounds, keys, ..region() };
        prop_assert_eq!(RegionMetadata::decode(&region.encode()), Ok(region));
    }

    #[test]
    fn an_altered_region_under_a_right_checksum_is_refused_or_usable(
        changes in vec((0..18usize, any::<u8>()), 1..3),
    ) {
        let mut record = postcard::to_allocvec(&region()).unwrap();
        let len = record.len();
        changes.into_iter().for_each(|(at, byte)| record[at % len] = byte);
        if let Ok(region) = decode_record::<RegionMetadata>(&record) {
            prop_assert!(region.segment_bounds.first() != Some(&0) && region.segment_bounds.is_sorted_by(|a, b| a < b));
            prop_assert_eq!(region.keys.len(), region.segment_bounds.len() * region.rails.count_ones() as usize);
        }
    }
}
