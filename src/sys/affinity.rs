//! The CPUs that our threads may use: those of the process, whatever OpenMP has bound the caller to.
//!
//! Linux keeps an affinity only for each thread. The caller's affinity is taken as the process's,
//! as a launcher or the application chose it, unless it is exactly one of OpenMP's places.

use std::cell::Cell;
use std::sync::OnceLock;

use rustix::process::{Pid, getppid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::openmp::{self, Binding, Cpus};

/// The CPUs of the thread that loaded the library, possibly before OpenMP bound that thread.
static AT_LOAD: OnceLock<Option<CpuSet>> = OnceLock::new();

super::loaded::at_load!(|| _ = AT_LOAD.set(sched_getaffinity(None).ok()));

thread_local! {
    /// Whether new threads can inherit this thread's affinity unchanged.
    static IS_INHERITABLE: Cell<bool> = const { Cell::new(false) };
}

fn members(set: CpuSet) -> Cpus {
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

fn cpus_of(thread: Option<Pid>) -> Option<Cpus> {
    sched_getaffinity(thread).ok().map(members)
}

/// Sets this thread's affinity. The kernel leaves out the CPUs that the cgroup forbids.
fn bind_to(cpus: impl IntoIterator<Item = usize>) {
    let mut set = CpuSet::new();
    cpus.into_iter().filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
    let _ = sched_setaffinity(None, &set);
}

/// Marks this thread as one of the library's, whose affinity new threads can inherit.
pub(super) fn mark_inheritable() {
    IS_INHERITABLE.set(true);
}

/// The CPUs that the caller gets back when this is dropped, if they were changed.
struct SavedCpus(Option<Cpus>);

impl Drop for SavedCpus {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(bind_to);
        IS_INHERITABLE.set(false);
    }
}

/// Runs `work` on the CPUs of the process, which every thread that it starts inherits.
pub(crate) fn of_process<T>(work: impl FnOnce() -> T) -> T {
    let _saved = (!IS_INHERITABLE.replace(true)).then(|| SavedCpus(unbind_from_place()));
    work()
}

/// If OpenMP has bound this thread to a place, widens its affinity to the CPUs of the process, and
/// returns that place.
fn unbind_from_place() -> Option<Cpus> {
    let place = cpus_of(None).filter(|cpus| cpus.len() < super::process::online_cpus())?;
    // A runtime that started after another had bound the thread knows only that place.
    let binding = (openmp::bindings().into_iter())
        .filter(|binding| binding.places.contains(&place))
        .max_by_key(|binding| binding.cpu_count)?;
    let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let threads = tasks.filter_map(|task| Pid::from_raw(task.file_name().to_str()?.parse().ok()?));
    let relatives = threads.chain(getppid()).filter_map(|thread| cpus_of(Some(thread)));
    let of_cgroup = std::iter::once_with(|| {
        bind_to(0..CpuSet::MAX_CPU);
        cpus_of(None)
    });
    let at_load = AT_LOAD.get().copied().flatten().map(members);
    bind_to(cpus_before_binding(&binding, &place, at_load, relatives.chain(of_cgroup.flatten())));
    Some(place)
}

/// The CPUs that the process had before `binding`. OpenMP reports only their number, and its places
/// may cover fewer or, with `GOMP_CPU_AFFINITY`, more. So the first candidate set of that size
/// wins.
fn cpus_before_binding(
    binding: &Binding,
    place: &Cpus,
    at_load: Option<Cpus>,
    others: impl Iterator<Item = Cpus>,
) -> Cpus {
    let mut of_places = place.clone();
    let all: Cpus = binding.places.iter().flatten().copied().collect();
    let around_place = [all].into_iter().chain(others).filter(|cpus| cpus.is_superset(place));
    let mut candidates = at_load.into_iter().chain(around_place);
    candidates.find(|cpus| cpus.len() == binding.cpu_count).unwrap_or_else(|| {
        for &cpu in binding.places.iter().flatten() {
            if of_places.len() < binding.cpu_count {
                of_places.insert(cpu);
            }
        }
        of_places
    })
}

/// Narrows this thread's affinity to `cpus`, unless that would leave it fewer than two.
pub(crate) fn prefer(cpus: &[usize]) {
    let mut chosen = cpus_of(None).unwrap_or_default();
    chosen.retain(|cpu| cpus.contains(cpu));
    // On a single CPU the thread could not dodge an application thread that spins there.
    if chosen.len() > 1 {
        bind_to(chosen);
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// On a host with 64 CPUs, where the caller is on the first of `places`, each a core of two.
    fn found(places: Range<usize>, cpu_count: usize, at_load: Range<usize>) -> Cpus {
        let places: Vec<_> = places.step_by(2).map(|cpu| Cpus::from([cpu, cpu + 1])).collect();
        let (place, others) = (places[0].clone(), [0..8, 0..64].map(Cpus::from_iter));
        cpus_before_binding(
            &Binding { places, cpu_count },
            &place,
            Some(at_load.collect()),
            others.into_iter(),
        )
    }

    #[test]
    fn a_launchers_cpus_are_found_and_never_exceeded() {
        assert_eq!(found(8..16, 8, 8..10), (8..16).collect());
        assert_eq!(found(8..16, 8, 0..64), (8..16).collect());
        assert_eq!(found(8..10, 8, 8..16), (8..16).collect());
        assert_eq!(found(8..12, 8, 8..10), (8..12).collect());
        assert_eq!(found(8..64, 8, 8..10), (8..16).collect());
        assert_eq!(found(0..64, 8, 8..16), (8..16).collect());
    }

    #[test]
    fn without_a_launcher_few_places_are_no_limit() {
        assert_eq!(found(8..10, 64, 8..10), (0..64).collect());
    }
}
