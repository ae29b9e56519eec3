//! The choice between copying and remapping.

use std::sync::Arc;

use slingrail::vmm::{Allocator, Buffer, Cutoff, Stream, Window};
use slingrail::{DeviceBuffer, Memory};

use crate::rig::{self, Outcome, Simulator, StreamBlocker, assert_holds, assert_refused, pattern};

rig::tests![
    slots_show_each_steps_buffers_at_any_cutoff,
    only_slots_below_the_cutoff_are_copied,
    the_automatic_cutoff_is_measured_once,
    copied_buffers_are_held_until_the_stream_has_passed,
    a_remap_waits_for_the_stream,
    buffers_that_do_not_fit_are_refused,
];

const SIZES: [usize; 3] = [100, 4096, 70_000];

fn buffers(stream: &Stream, step: u64) -> Outcome<Vec<Arc<Buffer>>> {
    let allocator = Allocator::new(stream.device())?;
    let fill = |size| {
        let buffer = allocator.allocate(size)?;
        buffer.write(0, &pattern(step + size as u64, size))?;
        Ok(Arc::new(buffer))
    };
    SIZES.into_iter().map(fill).collect()
}

fn slots_show_each_steps_buffers_at_any_cutoff() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    let (seen, result) =
        (DeviceBuffer::new(stream.device(), 70_000)?, DeviceBuffer::new(stream.device(), 6)?);
    result.write(0, b"result")?;
    for cutoff in [Cutoff::Off, Cutoff::Bytes(4096), Cutoff::Automatic] {
        let mut window = Window::new(&stream, &SIZES, cutoff)?;
        let addresses = [0, 1, 2].map(|slot| window.slot_address(slot).unwrap());
        for step in 0..3 {
            let buffers = buffers(&stream, step)?;
            window.bind(&buffers)?;
            for (address, size) in addresses.into_iter().zip(SIZES) {
                // SAFETY: all the memory outlives the wait.
                unsafe {
                    stream.copy(seen.address(), address, size)?;
                    stream.copy(address + size - 6, result.address(), 6)?;
                }
                stream.synchronize()?;
                assert_holds!(seen, 0, &pattern(step + size as u64, size));
            }
            window.write_back()?;
            stream.synchronize()?;
            for buffer in &buffers {
                assert_holds!(buffer, buffer.size() - 6, b"result");
            }
        }
    }
    Ok(())
}

fn only_slots_below_the_cutoff_are_copied() -> Outcome {
    let simulator = Simulator::find()?;
    let stream = Stream::new(&simulator.device(0))?;
    let (first, second) = (buffers(&stream, 0)?, buffers(&stream, 1)?);
    for (cutoff, copied) in [
        (Cutoff::Off, 0),
        (Cutoff::Bytes(4096), 1),
        (Cutoff::Bytes(4097), 2),
        (Cutoff::Bytes(usize::MAX), 3),
    ] {
        let mut window = Window::new(&stream, &SIZES, cutoff)?;
        window.bind(&first)?;
        let calls = simulator.counting(["hipMemcpyAsync", "hipMemMap"], || window.bind(&second))?;
        assert_eq!(calls, [copied, 3 - copied]);
    }
    Ok(())
}

fn the_automatic_cutoff_is_measured_once() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    let cutoff = || Window::new(&stream, &[1], Cutoff::Automatic).map(|window| window.cutoff());
    let first = cutoff()?;
    assert!(first <= 32 * rig::MIB);
    assert_eq!(cutoff()?, first);
    Ok(())
}

fn copied_buffers_are_held_until_the_stream_has_passed() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    let mut window = Window::new(&stream, &SIZES, Cutoff::Bytes(usize::MAX))?;
    let (first, second) = (buffers(&stream, 0)?, buffers(&stream, 1)?);
    window.bind(&first)?;
    let blocker = StreamBlocker::on(&stream);
    window.write_back()?;
    window.bind(&second)?;
    assert_eq!(Arc::strong_count(&first[0]), 2);
    blocker.release();
    stream.synchronize()?;
    window.bind(&second)?;
    assert_eq!(Arc::strong_count(&first[0]), 1);
    Ok(())
}

fn a_remap_waits_for_the_stream() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    let mut window = Window::new(&stream, &SIZES, Cutoff::Off)?;
    let (first, second) = (buffers(&stream, 0)?, buffers(&stream, 1)?);
    let seen = DeviceBuffer::new(stream.device(), 100)?;
    window.bind(&first)?;
    let blocker = StreamBlocker::on(&stream);
    // SAFETY: the window keeps its pages until the stream has passed.
    unsafe { stream.copy(seen.address(), window.address(), 100) }?;
    blocker.release_during(|| window.bind(&second))?;
    stream.synchronize()?;
    assert_holds!(seen, 0, &pattern(100, 100));
    Ok(())
}

fn buffers_that_do_not_fit_are_refused() -> Outcome {
    let stream = Stream::new(&rig::gpu()?)?;
    assert_refused(Window::new(&stream, &[1, 0], Cutoff::Off), "the size is 0");
    let mut window = Window::new(&stream, &SIZES, Cutoff::Off)?;
    assert_eq!(window.slot_address(3), None);
    let mut buffers = buffers(&stream, 0)?;
    assert_refused(window.bind(&buffers[..2]), "2 buffers cannot fill 3 slots");
    buffers.swap(1, 2);
    assert_refused(window.bind(&buffers), "slot 1 takes 4096 bytes");
    Ok(())
}
