//! A GPU's cache hides no bytes from a transfer, and keeps none of a transfer's to itself.
//!
//! These tests read and write GPU memory as a NIC does, since HIP's own calls come with fences.

use slingrail::Operation::{Read, Write};
use slingrail::vmm::Stream;
use slingrail::{DeviceBuffer, Memory};

use crate::rig::Kind::Gpu;
use crate::rig::sim::{self, BusyStream};
use crate::rig::{self, Buffer, KIB, Pair, Piece, assert_same, engine, gpu, pattern, scattered};

rig::tests![
    a_transfer_takes_no_old_bytes_from_a_cache,
    a_transfer_that_is_done_has_left_every_cache,
    a_held_stream_takes_no_old_bytes_from_its_cache,
    the_librarys_own_copies_take_no_old_bytes_from_a_cache,
];

const SIZE: usize = 128 * KIB;

/// Runs `check` on the usual path and the staged one, with pieces for copy calls and for the kernels.
fn on_each_path(check: impl Fn(&Pair, &[Piece])) {
    for settings in [&[][..], &[("gpu_path", "staged")]] {
        let (a, b) = (engine("a", settings), engine("b", settings));
        let pair = Pair::new(&a, &b, (Gpu(0), Gpu(1)), SIZE);
        for pieces in [&pair.whole()[..], &scattered(600, 200)] {
            check(&pair, pieces);
            rig::eventually("a kernel moved the small pieces", || {
                let launches = sim::rocm_counter(c"hipModuleLaunchKernel");
                check(&pair, pieces);
                pieces.len() == 1 || sim::rocm_counter(c"hipModuleLaunchKernel") > launches
            });
        }
    }
}

/// Each operation, with the addresses of its source and its destination, and their offsets.
fn directions(
    pair: &Pair,
    pieces: &[Piece],
) -> [(slingrail::Operation, [usize; 2], Vec<Piece>); 2] {
    let [here, there] = [&pair.here, &pair.there].map(|area| area.region.address());
    let reversed = pieces.iter().map(|&(local, remote, len)| (remote, local, len)).collect();
    [(Write, [here, there], pieces.to_vec()), (Read, [there, here], reversed)]
}

#[track_caller]
fn assert_moved(found: &[u8], source: &[u8], pieces: &[Piece]) {
    for &(from, to, len) in pieces {
        assert_same(&found[to..][..len], &source[from..][..len]);
    }
}

fn a_transfer_takes_no_old_bytes_from_a_cache() {
    on_each_path(|pair, pieces| {
        for (operation, [source, _], moved) in directions(pair, pieces) {
            let bytes = pattern(fastrand::u64(..), SIZE);
            [0, 1]
                .into_iter()
                .for_each(|ordinal| sim::load_into_cache(&gpu(ordinal), source, SIZE));
            sim::write_as_a_nic(source, &bytes);
            pair.way.run(operation, &pair.here, pieces).unwrap();
            let destination = if operation == Write { &pair.there } else { &pair.here };
            assert_moved(&destination.bytes(), &bytes, &moved);
        }
    });
}

fn a_transfer_that_is_done_has_left_every_cache() {
    on_each_path(|pair, pieces| {
        for (operation, [source, destination], moved) in directions(pair, pieces) {
            let bytes = pattern(fastrand::u64(..), SIZE);
            sim::write_as_a_nic(source, &bytes);
            pair.way.run(operation, &pair.here, pieces).unwrap();
            assert_moved(&sim::read_as_a_nic(destination, SIZE), &bytes, &moved);
        }
    });
}

/// The transfer is between other GPUs, so that no fence of its own reaches the held stream's cache.
fn a_held_stream_takes_no_old_bytes_from_its_cache() {
    let (a, b) = (engine("a", &[]), engine("b", &[]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(1)), SIZE);
    let (copy, scratch) = (Buffer::new(Gpu(2), SIZE), Buffer::new(Gpu(3), 2));
    let (wanted, transfer) = (pair.there.fill(), pair.way.prepare(Read, &pair.here, &pair.whole()));
    let (start, model) =
        (BusyStream::new(&gpu(3), scratch.address()), Stream::new(&gpu(2)).unwrap());
    transfer.post_after(&start.0, None).unwrap();
    sim::load_into_cache(&gpu(2), pair.here.region.address(), SIZE);
    transfer.hold(&model).unwrap();
    sim::copy_without_a_fence(&model, copy.address(), pair.here.region.address(), SIZE);
    drop(start);
    model.synchronize().unwrap();
    transfer.wait().unwrap();
    assert_same(&copy.read(0, SIZE), &wanted);
}

fn the_librarys_own_copies_take_no_old_bytes_from_a_cache() {
    let (buffer, copy) = (DeviceBuffer::new(&gpu(0), SIZE).unwrap(), Buffer::new(Gpu(0), SIZE));
    let rewrite = |seed| {
        let bytes = pattern(seed, SIZE);
        sim::load_into_cache(&gpu(0), buffer.address(), SIZE);
        sim::write_as_a_nic(buffer.address(), &bytes);
        bytes
    };
    let (bytes, mut found) = (rewrite(1), vec![0; SIZE]);
    buffer.read(0, &mut found).unwrap();
    assert_same(&found, &bytes);

    let (bytes, stream) = (rewrite(2), Stream::new(&gpu(0)).unwrap());
    // SAFETY: both outlive the wait.
    unsafe { stream.copy(copy.address(), buffer.address(), SIZE) }.unwrap();
    stream.synchronize().unwrap();
    assert_same(&copy.read(0, SIZE), &bytes);
}
