//! A held stream on NVIDIA GPUs that differ in how a NIC's writes become visible.
//!
//! No such GPU is at hand, so a stand-in for the driver answers as each would and records the flushes.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::device::{Device, Runtime, Stream};
use crate::rig::{self, Outcome, Simulator};

rig::tests![a_held_stream_is_flushed_in_the_way_that_its_gpu_offers];

const DRIVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gpu/flush_driver.c");

fn a_held_stream_is_flushed_in_the_way_that_its_gpu_offers() -> Outcome {
    let directory = tempfile::tempdir()?;
    if !rig::is_child() {
        // Where the simulator was built there is a compiler.
        Simulator::find()?;
        let mut compiler = Command::new("cc");
        compiler
            .args(["-shared", "-fPIC", DRIVER, "-o"])
            .arg(directory.path().join("libcuda.so.1"));
        assert!(compiler.status()?.success());
    }
    rig::in_child(&[("LD_LIBRARY_PATH", directory.path().to_str().unwrap())], || {
        let library = crate::sys::cuda::open().unwrap();
        // SAFETY: that is the function's type, and the words last for good.
        let [word, by_stream, by_host] = unsafe {
            library.function::<extern "C" fn() -> &'static [AtomicU64; 3]>("record").unwrap()()
        };
        // The GPUs are those of `flush_driver.c`.
        for (ordinal, flushes) in [[0, 0], [1, 0], [0, 1], [0, 0]].into_iter().enumerate() {
            let stream = Stream::new(&Device::new(Runtime::Cuda, ordinal as u32)?)?;
            let waker = Waker::from(Arc::new(stream.latch()?));
            // SAFETY: it is the word that the stream waits for, which is never freed.
            let word = unsafe { AtomicU64::from_ptr(word.load(SeqCst) as _) };
            assert_eq!((word.load(SeqCst), by_host.load(SeqCst)), (0, 0));
            waker.wake();
            let deadline = Instant::now() + Duration::from_secs(30);
            while word.load(SeqCst) == 0 {
                assert!(Instant::now() < deadline, "the stream of GPU {ordinal} is still held");
                std::thread::yield_now();
            }
            assert_eq!([by_stream, by_host].map(|count| count.swap(0, SeqCst)), flushes);
        }
        Ok(())
    })
}
