//! Where ROCm's releases, GPUs and queues differ from the usual ones.

use slingrail::Operation::Write;
use slingrail::{Device, DeviceError};

use crate::rig::Kind::{Gpu, Host};
use crate::rig::sim::{self, BusyStream};
use crate::rig::{self, Area, Buffer, MIB, Pair, engine, eventually, scattered};

rig::tests![
    our_copies_share_no_hardware_queue_with_the_model,
    managed_memory_is_host_memory_on_an_apu { SIM_ROCM_INTEGRATED = "1" },
    the_memory_of_another_rocr_client_is_registered,
    host_memory_works_beside_a_later_rocm { SIM_ROCM_VERSION = "8" },
    the_kernel_is_compiled_only_once_it_is_needed,
];

const STAGED: (&str, &str) = ("gpu_path", "staged");

fn our_copies_share_no_hardware_queue_with_the_model() {
    let (a, b) = (engine("a", &[STAGED]), engine("b", &[STAGED]));
    let (pair, scratch) = (Pair::new(&a, &b, (Gpu(0), Gpu(0)), 4 * MIB), Buffer::new(Gpu(0), 2));
    pair.check(Write, &pair.whole());
    let _model: Vec<_> =
        (0..16).map(|_| BusyStream::new(&rig::gpu(0), scratch.address())).collect();
    pair.check_both_ways(&pair.whole());
}

fn managed_memory_is_host_memory_on_an_apu() {
    let (a, address) = (engine("a", &[]), sim::managed_memory(MIB));
    // SAFETY: the memory is never freed.
    assert!(unsafe { a.register_raw(address, MIB) }.unwrap().device().is_none());
}

fn the_memory_of_another_rocr_client_is_registered() {
    let (a, b, buffer) = (engine("a", &[]), engine("b", &[]), Buffer::new(Gpu(1), 4 * MIB));
    sim::disown(buffer.address());
    // SAFETY: the buffer outlives the region, if one is made.
    rig::assert_refused(unsafe { b.register_raw(buffer.address(), 5 * MIB) }, &["no memory"]);
    let there = Area::within(&b, buffer, 100, 3 * MIB);
    Pair::of(&a, &b, Area::new(&a, Host, 3 * MIB), there).check_every_shape();
}

fn host_memory_works_beside_a_later_rocm() {
    let (a, b, on_gpu) = (engine("a", &[]), engine("b", &[]), sim::device_memory(MIB));
    Pair::new(&a, &b, (Host, Host), 3 * MIB).check_every_shape();
    assert!(matches!(Device::of(on_gpu), Err(DeviceError::UnsupportedRocm { major: 8, .. })));
}

fn the_kernel_is_compiled_only_once_it_is_needed() {
    let (a, b) = (engine("a", &[STAGED]), engine("b", &[STAGED]));
    let pair = Pair::new(&a, &b, (Gpu(0), Gpu(0)), 4 * MIB);
    pair.check_both_ways(&pair.whole());
    assert_eq!(sim::rocm_counter(c"hiprtcCompileProgram"), 0);
    eventually("the kernel took over", || {
        pair.check_both_ways(&scattered(500, 100));
        sim::rocm_counter(c"hipModuleLaunchKernel") > 0
    });
    assert_eq!((sim::rocm_counter(c"hiprtcCompileProgram"), rig::unusual_warnings()), (1, 0));
}
