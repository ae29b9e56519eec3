//! The thread bindings of the OpenMP runtimes that the application has loaded.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::library::Family;
use super::{fork, threads};

/// The GNU, LLVM and Intel runtimes.
static RUNTIMES: [Family; 3] =
    [Family::new("libgomp"), Family::new("libomp"), Family::new("libiomp5")];
const VARIABLES: [&str; 4] = ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];

pub(super) type Cpus = BTreeSet<usize>;

pub(super) struct Binding {
    /// The CPU sets to which the runtime binds its threads.
    pub places: Vec<Cpus>,
    /// How many CPUs the process had before any thread was bound.
    pub cpu_count: usize,
}

/// The binding of each loaded runtime that binds threads. Python wheels bring copies of their own.
pub(super) fn bindings() -> Vec<Binding> {
    RUNTIMES.iter().flat_map(Family::loaded_paths).filter_map(|path| binding_of(&path)).collect()
}

fn binding_of(path: &Path) -> Option<Binding> {
    type CountThreads = unsafe extern "C" fn(*const c_void) -> c_int;
    let _delay = fork::delay();
    // SAFETY: the library is loaded already, so none of its code runs.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()?;
    // SAFETY: that is the signature in LLVM's and Intel's runtimes, and GNU's has no such function.
    let Ok(count_threads) = (unsafe { library.get::<CountThreads>(b"__kmpc_global_num_threads") })
    else {
        return read(&library);
    };
    // Any other call would start an LLVM or Intel runtime, and bind the calling thread.
    let may_bind = VARIABLES.iter().any(|name| std::env::var_os(name).is_some());
    // SAFETY: the call only reads a number, and ignores its argument.
    let has_started = unsafe { count_threads(std::ptr::null()) } > 0;
    (may_bind && has_started).then(|| threads::run("openmp", || read(&library)).ok()?)?
}

fn read(library: &Library) -> Option<Binding> {
    type Count = unsafe extern "C" fn() -> c_int;
    type CountAt = unsafe extern "C" fn(c_int) -> c_int;
    type ListAt = unsafe extern "C" fn(c_int, *mut c_int);
    // SAFETY: the signatures are those of OpenMP 4.5, and each list has the room that it asks for.
    unsafe {
        let count_places = library.get::<Count>(b"omp_get_num_places").ok()?;
        let count_cpus = library.get::<Count>(b"omp_get_num_procs").ok()?;
        let count_at = library.get::<CountAt>(b"omp_get_place_num_procs").ok()?;
        let list_at = library.get::<ListAt>(b"omp_get_place_proc_ids").ok()?;
        let place = |number| {
            let mut cpus = vec![0; usize::try_from(count_at(number)).ok().filter(|&len| len > 0)?];
            list_at(number, cpus.as_mut_ptr());
            Some(cpus.into_iter().flat_map(usize::try_from).collect())
        };
        let places: Vec<_> = (0..count_places()).filter_map(place).collect();
        (!places.is_empty()).then(|| Binding { places, cpu_count: count_cpus().max(0) as usize })
    }
}
