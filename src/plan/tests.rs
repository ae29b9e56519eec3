use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SIZE: u64 = 600;

fn segment_bounds() -> impl Strategy<Value = SegmentBounds> {
    proptest::collection::btree_set(1..SIZE, 0..6)
        .prop_map(|cuts| SegmentBounds(cuts.into_iter().chain([SIZE]).collect()))
}

/// Descriptors, of which about half continue the one before.
fn descriptors() -> impl Strategy<Value = Vec<(Regions, Piece)>> {
    vec((0..2u32, 0..2u32, 0..SIZE, 0..SIZE, 0..200u64, any::<bool>()), 0..40).prop_map(|rows| {
        let mut list: Vec<(Regions, Piece)> = Vec::new();
        for (local_region, remote_region, local, remote, len, follows) in rows {
            let (regions, local, remote) = match list.last().filter(|_| follows) {
                Some((regions, last)) => (*regions, last.local + last.len, last.remote + last.len),
                None => (Regions { local: local_region, remote: remote_region }, local, remote),
            };
            list.push((regions, Piece { local, remote, len: len.min(SIZE - local.max(remote)) }));
        }
        list
    })
}

fn whole(group: &Group) -> Span {
    group.span(0..group.bytes)
}

fn bytes_of(regions: Regions, piece: Piece) -> impl Iterator<Item = [u64; 4]> {
    (0..piece.len).map(move |i| {
        [regions.local.into(), piece.local + i, regions.remote.into(), piece.remote + i]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn operations_cover_every_byte_once_and_cross_no_segment_bound_or_limit(
        layouts in vec(segment_bounds(), 4),
        descriptors in descriptors(),
        small_below in 0..100u64,
        limits in vec((13..300u64, 0..13u64, prop_oneof![1..6usize, 17..40usize]), 2),
    ) {
        let mut planner = Planner::new(descriptors.len());
        for side in layouts.chunks(2) {
            planner.add_local(&side[0]);
            planner.add_remote(&side[1]);
        }
        for &(regions, piece) in &descriptors {
            planner.extend(regions, [piece], small_below);
        }

        let mut moved = Vec::new();
        for group in &planner.finish() {
            prop_assert!(group.pieces(whole(group)).all(|piece| (piece.len < small_below) == group.small));
            let Segments { regions, local_segment, remote_segment } = group.segments;
            let local = layouts[2 * regions.local as usize].bounds(local_segment as usize).unwrap();
            let remote = layouts[2 * regions.remote as usize + 1].bounds(remote_segment as usize).unwrap();
            // The second round cuts each operation again, as a replay on another rail does.
            let middle = group.cut_near(group.bytes / 2, small_below);
            prop_assert!((middle - group.bytes / 2) <= small_below);
            let mut spans = vec![group.span(0..middle), group.span(middle..group.bytes)];
            for &(budget, overhead, max_pieces) in &limits {
                for mut rest in std::mem::take(&mut spans) {
                    while rest.bytes() > 0 {
                        let (head, count, tail) = group.split(rest, budget, overhead, max_pieces);
                        prop_assert!(head.bytes() > 0 && head.bytes() + overhead * count as u64 <= budget);
                        prop_assert!(count <= max_pieces && count == group.pieces(head).count());
                        for span in [head, tail] {
                            prop_assert!(group.counted_pieces(span).eq(group.pieces(span)));
                        }
                        spans.push(head);
                        rest = tail;
                    }
                }
            }
            for piece in spans.iter().flat_map(|&span| group.pieces(span)) {
                let whole = Piece { local: local.0 + piece.local, remote: remote.0 + piece.remote, ..piece };
                prop_assert!(whole.local + whole.len <= local.1 && whole.remote + whole.len <= remote.1);
                moved.extend(bytes_of(regions, whole));
            }
        }

        let mut wanted: Vec<_> = descriptors.iter().flat_map(|&(regions, piece)| bytes_of(regions, piece)).collect();
        wanted.sort_unstable();
        moved.sort_unstable();
        prop_assert_eq!(moved, wanted);
    }

    #[test]
    fn a_run_of_descriptors_is_planned_as_if_they_came_one_by_one(
        (local, remote) in (segment_bounds(), segment_bounds()),
        runs in vec((0..2u32, vec((0..6u64, 0..3u64, 0..3u64), 0..60)), 0..6),
        small_below in 0..6u64,
    ) {
        let plans = [1, usize::MAX].map(|at_once| {
            let mut planner = Planner::new(0);
            let locals = [planner.add_local(&local), planner.add_local(&remote)];
            let remote = planner.add_remote(&remote);
            for (number, steps) in &runs {
                let pieces = steps.iter().scan([0, 0], |[here, there], &(len, gap, far_gap)| {
                    (*here, *there) = (*here + gap + len, *there + far_gap + len);
                    Some(Piece { local: *here - len, remote: *there - len, len })
                });
                let regions = Regions { local: locals[*number as usize], remote };
                for run in pieces.collect::<Vec<_>>().chunks(at_once) {
                    planner.extend(regions, run.iter().copied(), small_below);
                }
            }
            let describe = |group: &Group| (group.segments, group.small, group.rows().to_vec());
            planner.finish().iter().map(describe).collect::<Vec<_>>()
        });
        prop_assert_eq!(&plans[0], &plans[1]);
    }

    #[test]
    fn spanning_groups_keep_each_piece_in_the_segments_that_they_list(
        (local, remote) in (segment_bounds(), segment_bounds()),
        descriptors in descriptors(),
        small_below in 0..100u64,
        at_once in prop_oneof![Just(1), Just(40)],
    ) {
        let mut planner = Planner::new(descriptors.len());
        let regions = Regions { local: planner.add_local(&local), remote: planner.add_remote(&remote) };
        planner.allow_spanning(regions);
        for run in descriptors.chunks(at_once) {
            planner.extend(regions, run.iter().map(|&(_, piece)| piece), small_below);
        }

        let (groups, mut moved) = (planner.finish(), Vec::new());
        prop_assert!(groups.len() <= SCATTERED_GROUPS + 3);
        for group in &groups {
            let here = local.bounds(group.segments.local_segment as usize).unwrap().0;
            let there = remote.bounds(group.segments.remote_segment as usize).unwrap().0;
            let listed: Vec<_> = group.remote_segments().collect();
            let halves = [0..group.bytes / 2, group.bytes / 2..group.bytes];
            for (piece, slot) in halves.into_iter().flat_map(|half| group.pieces_with_slots(group.span(half))) {
                let piece = Piece { local: here + piece.local, remote: there + piece.remote, ..piece };
                prop_assert_eq!(local.segment_at(piece.local), local.segment_at(piece.local + piece.len - 1));
                for offset in [piece.remote, piece.remote + piece.len - 1] {
                    prop_assert_eq!(remote.segment_at(offset), (listed[slot].0, there + listed[slot].1));
                }
                moved.extend(bytes_of(regions, piece));
            }
            prop_assert!(group.pieces(whole(group)).all(|piece| (piece.len < small_below) == group.small));
        }
        let mut wanted: Vec<_> = descriptors.iter().flat_map(|&(_, piece)| bytes_of(regions, piece)).collect();
        wanted.sort_unstable();
        moved.sort_unstable();
        prop_assert_eq!(moved, wanted);
    }

    #[test]
    fn a_repeated_pattern_moves_what_its_pieces_would(
        (local, remote) in (segment_bounds(), segment_bounds()),
        pieces in vec((0..100usize, 0..100usize, 0..50usize), 0..20),
        origins in vec((0..SIZE - 150, 0..SIZE - 150), 0..6),
        small_below in 0..50u64,
    ) {
        let pattern = Pattern::from_iter(pieces);
        let mut planner = Planner::new(0);
        let regions = Regions { local: planner.add_local(&local), remote: planner.add_remote(&remote) };
        let (mut wanted, mut moved) = (Vec::new(), Vec::new());
        let shifted = |piece: Piece, here, there| {
            bytes_of(regions, Piece { local: piece.local + here, remote: piece.remote + there, ..piece })
        };
        for &(here, there) in &origins {
            planner.repeat(regions, &pattern, [here, there], small_below);
            wanted.extend(pattern.pieces.iter().flat_map(|&piece| shifted(piece, here, there)));
        }
        for group in &planner.finish() {
            let here = local.bounds(group.segments.local_segment as usize).unwrap();
            let there = remote.bounds(group.segments.remote_segment as usize).unwrap();
            for piece in group.pieces(whole(group)) {
                prop_assert!(here.0 + piece.local + piece.len <= here.1 && there.0 + piece.remote + piece.len <= there.1);
                moved.extend(shifted(piece, here.0, there.0));
            }
        }
        wanted.sort_unstable();
        moved.sort_unstable();
        prop_assert_eq!(moved, wanted);
    }

    #[test]
    fn a_dense_range_is_cut_only_at_segment_bounds_however_it_was_described(
        (local, remote) in (segment_bounds(), segment_bounds()),
        descriptors in segment_bounds(),
    ) {
        let mut planner = Planner::new(0);
        let regions = Regions { local: planner.add_local(&local), remote: planner.add_remote(&remote) };
        for (start, end) in (0..).map_while(|index| descriptors.bounds(index)) {
            planner.extend(regions, [Piece { local: start, remote: start, len: end - start }], 0);
        }
        let cuts: std::collections::BTreeSet<_> = local.0.iter().chain(&*remote.0).collect();
        let groups = planner.finish();
        prop_assert_eq!(groups.len(), cuts.len());
        prop_assert!(groups.iter().all(|group| group.piece_count() == 1));
    }
}

#[test]
fn neighbours_merge_only_when_dense_on_both_sides() {
    let segment_bounds = SegmentBounds([1000].into());
    let mut planner = Planner::new(0);
    let regions = Regions {
        local: planner.add_local(&segment_bounds),
        remote: planner.add_remote(&segment_bounds),
    };
    for (local, remote, len) in [(0, 100, 10), (500, 500, 0), (10, 110, 10), (20, 200, 10)] {
        planner.extend(regions, [Piece { local, remote, len }], 0);
    }
    let merged =
        [Piece { local: 0, remote: 100, len: 20 }, Piece { local: 20, remote: 200, len: 10 }];
    let group = planner.finish().remove(0);
    assert_eq!(group.pieces(whole(&group)).collect::<Vec<_>>(), merged);
    assert_eq!(
        [(17, 3), (16, 3), (20, 100)].map(|(at, slack)| group.cut_near(at, slack)),
        [20, 16, 20]
    );
}

#[test]
fn offsets_and_lengths_beyond_32_bits_are_kept() {
    let gib = 1u64 << 30;
    let segment_bounds = SegmentBounds([64 * gib].into());
    let mut planner = Planner::new(0);
    let regions = Regions {
        local: planner.add_local(&segment_bounds),
        remote: planner.add_remote(&segment_bounds),
    };
    planner.extend(regions, [Piece { local: 5 * gib, remote: 40 * gib, len: 20 * gib }], 0);
    let group = planner.finish().remove(0);
    let (_, _, rest) = group.split(whole(&group), 9 * gib, 0, 4);
    let left = Piece { local: 14 * gib, remote: 49 * gib, len: 11 * gib };
    assert_eq!(group.pieces(rest).collect::<Vec<_>>(), [left]);
}

#[test]
fn only_even_steps_of_equal_pieces_are_strides() {
    let strides = |pieces: &[_]| Pattern::from_iter(pieces.iter().copied()).plan(0)[0].strides();
    let back = 30u64.wrapping_neg();
    assert_eq!(strides(&[(5, 90, 10), (25, 70, 10), (45, 50, 10)]), Some([[5, 90], [10, back]]));
    assert_eq!(strides(&[(5, 90, 10)]), Some([[5, 90], [0, 0]]));
    assert_eq!(strides(&[(5, 90, 10), (25, 70, 10), (46, 50, 10)]), None);
    assert_eq!(strides(&[(5, 90, 10), (25, 70, 10), (45, 50, 9)]), None);
    assert_eq!(strides(&[(5, 90, 9), (25, 70, 10), (45, 50, 10)]), None);
}

#[test]
fn long_runs_within_segments_keep_their_strides() {
    let segment_bounds = SegmentBounds((1..=20).map(|segment| segment * 1000).collect());
    let mut planner = Planner::new(0);
    let regions = Regions {
        local: planner.add_local(&segment_bounds),
        remote: planner.add_remote(&segment_bounds),
    };
    planner.allow_spanning(regions);
    planner.extend(
        regions,
        (0..2000).map(|at| Piece { local: at * 10, remote: at * 10, len: 4 }),
        0,
    );
    let groups = planner.finish();
    assert_eq!(groups.len(), 20);
    assert!(groups.iter().all(|group| !group.is_spanning() && group.strides().is_some()));
}
