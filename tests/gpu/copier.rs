//! Gathering and scattering, by the kernel and by plain copies.

use std::time::Duration;

use slingrail::vmm::Reservation;
use slingrail::{Device, DeviceBuffer, Memory};

use crate::device::{Copier, Extent, Pinned};
use crate::private::twin;
use crate::rig::{self, MIB, Outcome, Simulator};
use crate::rig::{assert_holds, assert_refused, assert_same_bytes, pattern};

rig::tests![
    pieces_of_every_alignment_and_length_move,
    few_or_large_pieces_move,
    pages_of_a_kv_cache_move,
    the_largest_call_moves,
    a_call_beyond_the_limits_is_refused,
    calls_in_flight_do_not_disturb_each_other,
    pieces_in_vmm_chunks_move,
    small_pieces_cost_one_launch,
    a_ticket_waits_for_its_copy,
    a_failed_stream_is_reported,
    pieces_move_without_a_compiler,
    pieces_move_when_the_kernel_does_not_load,
];

pub const TIME_LIMIT: Duration = Duration::from_secs(10);
const SIZE: usize = 4 * MIB;

struct Bench {
    copier: Copier,
    _pinned: Pinned,
    host: Vec<u8>,
    buffer: DeviceBuffer,
}

impl Bench {
    fn on(device: &Device) -> Outcome<Self> {
        let (private, host) = (twin(device), vec![0; SIZE]);
        Ok(Self {
            copier: Copier::new(&private)?,
            // SAFETY: the fields drop in their order.
            _pinned: unsafe { private.pin(host.as_ptr() as usize, SIZE) }?,
            host,
            buffer: DeviceBuffer::new(device, SIZE)?,
        })
    }

    /// Moves pieces, given as offset and length, both ways. No other byte may change.
    fn check(&mut self, layout: &[(usize, usize)]) -> Outcome {
        let (pieces, mut on_device) = (extents(&self.buffer, layout), pattern(1, SIZE));
        self.buffer.write(0, &on_device)?;
        self.host.fill(0xee);
        // SAFETY: both ends outlive the copier.
        let ticket = unsafe { self.copier.gather(&pieces, self.host[16..].as_mut_ptr()) }?;
        self.copier.wait(TIME_LIMIT)?;
        assert!(self.copier.is_done(ticket)?);
        let mut expected = vec![0xee; 16];
        for &(offset, len) in layout {
            expected.extend_from_slice(&on_device[offset..][..len]);
        }
        expected.resize(SIZE, 0xee);
        assert_same_bytes(&self.host, &expected);

        self.host.copy_from_slice(&pattern(2, SIZE));
        // SAFETY: both ends outlive the copier.
        unsafe { self.copier.scatter(self.host.as_ptr(), &pieces) }?;
        self.copier.wait(TIME_LIMIT)?;
        let mut packed = 0;
        for &(offset, len) in layout {
            on_device[offset..][..len].copy_from_slice(&self.host[packed..][..len]);
            packed += len;
        }
        assert_holds!(self.buffer, 0, &on_device);
        Ok(())
    }
}

fn extents(memory: &impl Memory, layout: &[(usize, usize)]) -> Vec<Extent> {
    let extent = |&(offset, len)| Extent { address: memory.address() + offset, len };
    layout.iter().map(extent).collect()
}

/// `count` pieces with a gap after each, from the highest address down.
fn strided(count: usize, len: usize) -> Vec<(usize, usize)> {
    (0..count).rev().map(|at| (at * 2 * len, len)).collect()
}

fn pieces_of_every_alignment_and_length_move() -> Outcome {
    let mut bench = Bench::on(&rig::gpu()?)?;
    let lengths = [0, 1, 3, 4, 15, 16, 17, 127, 512, 531, 2048, 2049, 5001];
    let piece = |index: usize| (index * 8192 + index % 17, lengths[index % lengths.len()]);
    bench.check(&(0..17 * lengths.len()).map(piece).collect::<Vec<_>>())?;
    // The first piece is aligned at both ends, so each width of the kernel meets a ragged tail.
    for offset in [0, 4, 1] {
        let layout = [1, 2, 3, 4, 5].map(|index| (index * 8192 + offset, 2047));
        bench.check(&layout)?;
    }
    Ok(())
}

fn few_or_large_pieces_move() -> Outcome {
    let mut bench = Bench::on(&rig::gpu()?)?;
    bench.check(&[])?;
    bench.check(&[(0, 0); 9])?;
    bench.check(&[(5000, 7), (3, 0), (1, MIB - 7)])?;
    bench.check(&strided(8, MIB / 8))
}

/// Where the runtime takes a batch of copies, these go as one.
fn pages_of_a_kv_cache_move() -> Outcome {
    let mut bench = Bench::on(&rig::gpu()?)?;
    bench.check(&strided(64, 32 << 10))?;
    let lengths = [0, 1, 65_537, 20_000, 99_999];
    let piece = |index: usize| (index * 100_003, lengths[index % lengths.len()]);
    bench.check(&(0..40).map(piece).collect::<Vec<_>>())
}

fn the_largest_call_moves() -> Outcome {
    let mut bench = Bench::on(&rig::gpu()?)?;
    bench.check(&strided(16_384, 128))?;
    // One long piece among the most that are allowed makes the longest table.
    let mut layout = strided(16_383, 1);
    layout.push((MIB, 2 * MIB - 16_383));
    bench.check(&layout)
}

fn a_call_beyond_the_limits_is_refused() -> Outcome {
    let mut bench = Bench::on(&rig::gpu()?)?;
    for layout in [strided(16_385, 1), vec![(0, 1024); 2049]] {
        let pieces = extents(&bench.buffer, &layout);
        // SAFETY: both ends outlive the copier.
        let result = unsafe { bench.copier.gather(&pieces, bench.host.as_mut_ptr()) };
        assert_refused(result, "limit of 16384");
    }
    bench.check(&strided(8, 8))
}

fn calls_in_flight_do_not_disturb_each_other() -> Outcome {
    let mut bench = Bench::on(&rig::gpu()?)?;
    let on_device = pattern(3, SIZE);
    bench.buffer.write(0, &on_device)?;
    let mut expected = Vec::new();
    for call in 0..64 {
        let mut layout = strided(32, 256);
        for (offset, len) in &mut layout {
            *offset += call * 4099;
            expected.extend_from_slice(&on_device[*offset..][..*len]);
        }
        let pieces = extents(&bench.buffer, &layout);
        // SAFETY: both ends outlive the copier, and each call has its own part of the host's.
        unsafe {
            let host = bench.host.as_mut_ptr().add(call * 32 * 256);
            bench.copier.gather(&pieces, host)?;
        }
    }
    bench.copier.wait(TIME_LIMIT)?;
    assert_same_bytes(&bench.host[..expected.len()], &expected);
    Ok(())
}

fn pieces_in_vmm_chunks_move() -> Outcome {
    let (device, granule) = rig::vmm_gpu()?;
    let mapping = Reservation::new(&device, 5 * granule)?.map(0, &rig::slices::<5>(&device))?;
    let layout = [1, 2, 3, 4, 5].map(|end| (end * granule - 33, 33));
    let (pieces, sent, mut back) = (extents(&mapping, &layout), pattern(4, 165), [0; 165]);
    let mut copier = Copier::new(&twin(&device))?;
    // SAFETY: all three outlive the copier.
    unsafe {
        copier.scatter(sent.as_ptr(), &pieces)?;
        copier.gather(&pieces, back.as_mut_ptr())?;
    }
    copier.wait(TIME_LIMIT)?;
    assert_same_bytes(&back, &sent);
    assert_holds!(mapping, 2 * granule - 33, &sent[33..66]);
    Ok(())
}

/// The launches and the copy calls that 1,024 small pieces take, both ways.
fn calls_for_small_pieces(simulator: &Simulator, device: u32) -> Outcome<[u64; 2]> {
    let mut bench = Bench::on(&simulator.device(device))?;
    let counters = ["hipModuleLaunchKernel", "hipMemcpyAsync"];
    let [launches, copies] = simulator.counting(counters, || bench.check(&strided(1024, 256)))?;
    let of_the_check_itself = 2;
    Ok([launches, copies - of_the_check_itself])
}

fn small_pieces_cost_one_launch() -> Outcome {
    assert_eq!(calls_for_small_pieces(&Simulator::find()?, 3)?, [2, 0]);
    Ok(())
}

fn a_ticket_waits_for_its_copy() -> Outcome {
    let simulator = Simulator::find()?;
    let mut bench = Bench::on(&simulator.device(0))?;
    let pieces = extents(&bench.buffer, &strided(8, 8));
    simulator.hold_streams(true);
    // SAFETY: both ends outlive the copier.
    let ticket = unsafe { bench.copier.gather(&pieces, bench.host.as_mut_ptr()) };
    let waited = bench.copier.wait(Duration::from_millis(5));
    let done = bench.copier.is_done(ticket.clone()?);
    simulator.hold_streams(false);
    assert_refused(waited, "did not finish within 5ms");
    assert!(!done?);
    bench.copier.wait(TIME_LIMIT)?;
    assert!(bench.copier.is_done(ticket?)?);
    Ok(())
}

fn a_failed_stream_is_reported() -> Outcome {
    let simulator = Simulator::find()?;
    let mut bench = Bench::on(&simulator.device(0))?;
    let pieces = extents(&bench.buffer, &[(0, 8)]);
    simulator.hold_streams(true);
    simulator.fail(Some(c"hipStreamQuery"), 1, Simulator::ILLEGAL_ADDRESS);
    // SAFETY: both ends outlive the copier.
    let started = unsafe { bench.copier.gather(&pieces, bench.host.as_mut_ptr()) };
    let waited = started.and_then(|_| bench.copier.wait(TIME_LIMIT));
    simulator.hold_streams(false);
    assert_refused(waited, "illegal memory access");
    Ok(())
}

fn pieces_move_without_a_compiler() -> Outcome {
    let simulator = Simulator::find()?;
    // A process compiles only once for each device.
    rig::in_child(&[], || {
        let compilation_error = 6;
        simulator.fail(Some(c"hiprtcCompileProgram"), 1, compilation_error);
        assert_eq!(calls_for_small_pieces(&simulator, 0)?, [0, 2048]);
        assert_eq!(simulator.count("live"), 0);
        Ok(())
    })
}

fn pieces_move_when_the_kernel_does_not_load() -> Outcome {
    let simulator = Simulator::find()?;
    simulator.fail(Some(c"hipModuleLoadData"), 1, Simulator::UNKNOWN);
    assert_eq!(calls_for_small_pieces(&simulator, 0)?, [0, 2048]);
    Ok(())
}
