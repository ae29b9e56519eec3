//! Sets environment variables before libfabric starts, since it reads them only once.
//!
//! RCCL may share the library, so a variable that has a value keeps it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{cxi, monitor};
use crate::sys::libfabric::Libfabric;
use crate::sys::library::Family;
use crate::sys::{environment, fork, hip};

const DMABUF: &str = "FI_HMEM_ROCR_USE_DMABUF";

/// Whether libfabric is known not to have started with ROCr's dma-bufs on.
static STARTED_WITHOUT_DMABUF: OnceLock<bool> = OnceLock::new();

static HAS_SET_DMABUF: AtomicBool = AtomicBool::new(false);

/// A variable's value without our own dma-buf default, as if another library had started libfabric.
pub(crate) fn inherited(name: &str) -> Option<String> {
    cxi::environment(name).filter(|_| name != DMABUF || !HAS_SET_DMABUF.load(Relaxed))
}

/// The process's libfabric, or why there is none.
pub(crate) fn libfabric() -> Result<&'static Libfabric, &'static str> {
    fork::delayed(|| STARTED_WITHOUT_DMABUF.get_or_init(prepare));
    Libfabric::get()
}

fn prepare() -> bool {
    hip::preload_hsa();
    if cxi::installed_nics().is_empty() {
        return false;
    }
    // Before 2.2, a full cache maps a whole allocation again for each region inside it.
    environment::set_default("FI_MR_CACHE_MAX_SIZE", &(1u64 << 56).to_string());
    // ROCr exports no VMM memory. cxi sets the variable as it starts, so unset means never on.
    let is_untouched = Family::new("libfabric").loaded_path().is_none();
    let has_set = std::env::var_os(DMABUF).is_none()
        && has_peer_memory()
        && environment::set_default(DMABUF, "0");
    HAS_SET_DMABUF.store(has_set, Relaxed);
    // Loading libfabric does not initialize it.
    Libfabric::get().into_iter().for_each(monitor::choose);
    has_set || is_untouched || began_without_dmabuf()
}

fn began_without_dmabuf() -> bool {
    let (initial, entry) =
        (fs::read("/proc/self/environ").unwrap_or_default(), format!("{DMABUF}=0"));
    initial.split(|&byte| byte == 0).any(|other| other == entry.as_bytes())
}

/// Whether cxi's driver can reach an AMD GPU without dma-bufs. With upstream amdgpu it cannot.
fn has_peer_memory() -> bool {
    let symbols =
        File::open("/proc/kallsyms").ok().filter(|_| Path::new("/sys/module/amdgpu").exists());
    let mut symbols =
        symbols.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    // A container may show an empty list.
    symbols.next().is_none() || symbols.any(|line| line.contains("amdkfd_query_rdma_interface"))
}

/// Whether it is certain that libfabric asks ROCr for no dma-buf.
pub(crate) fn rocr_exports_are_off() -> bool {
    STARTED_WITHOUT_DMABUF.get() == Some(&true) && cxi::environment(DMABUF).as_deref() == Some("0")
}

/// A warning if several ROCr libraries are loaded: libfabric may then take GPU for host memory.
pub(crate) fn rocr_mismatch() -> Option<String> {
    let copies: Vec<_> =
        hip::HSA.loaded_copies().iter().map(|path| path.display().to_string()).collect();
    (copies.len() > 1).then(|| {
        format!(
            "libfabric and the application have loaded different ROCr libraries ({}); import the \
             framework before anything starts libfabric, or unload the site's ROCm module",
            copies.join(" and ")
        )
    })
}
