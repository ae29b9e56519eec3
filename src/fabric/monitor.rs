//! Chooses the memory monitor of libfabric's registration cache, on a machine with Slingshot.
//!
//! libfabric's default is `memhooks`, which can deadlock with ROCr and CUDA.

use std::fs::{self, OpenOptions};
use std::sync::OnceLock;

use super::{cxi, listing};
use crate::device::Runtime;
use crate::sys::libfabric::Libfabric;
use crate::sys::{environment, fork, hip, process};

const VARIABLE: &str = "FI_MR_CACHE_MONITOR";
pub(super) const KDREG2: &str = "/dev/kdreg2";

/// Features of a libfabric build. The version does not show them: HPE's 1.22 has much of 2.0.
#[derive(Clone, Copy)]
struct Build {
    has_kdreg2: bool,
    /// The build opens its userfaultfd for user-mode faults only, which needs no privilege.
    is_user_only: bool,
}

impl Build {
    fn of(library: &Libfabric) -> Self {
        static BUILD: OnceLock<Build> = OnceLock::new();
        let _delay = fork::delay();
        *BUILD.get_or_init(|| {
            let contents = listing::library_path(library).and_then(|path| fs::read(path).ok());
            let contents = contents.unwrap_or_default();
            let has =
                |text: &str| contents.split(|&byte| byte == 0).any(|it| it == text.as_bytes());
            // The releases that know the name "kdreg2" are those that open userfaultfd that way.
            Self { has_kdreg2: has(KDREG2), is_user_only: has("kdreg2") }
        })
    }
}

fn kdreg2_opens() -> bool {
    OpenOptions::new().read(true).write(true).open(KDREG2).is_ok()
}

/// Selects the best monitor that works, unless the user has chosen. Call before libfabric starts.
pub(super) fn choose(library: &Libfabric) {
    if std::env::var_os(VARIABLE).is_some() {
        return;
    }
    let build = Build::of(library);
    if build.has_kdreg2 && kdreg2_opens() {
        environment::set_default(VARIABLE, "kdreg2");
    } else if process::can_watch_faults(build.is_user_only) {
        environment::set_default(VARIABLE, "userfaultfd");
    } else {
        // Host memory is then not cached. GPU memory still is, under its runtime's own monitor.
        environment::set_default(VARIABLE, "disabled");
    }
}

/// Fails if the chosen monitor cannot start and libfabric would then crash in its ROCr monitor.
pub(crate) fn check(library: &Libfabric) -> Result<(), String> {
    let monitor = cxi::environment(VARIABLE).unwrap_or_default();
    let lack = match monitor.as_str() {
        "kdreg2" if !kdreg2_opens() => KDREG2,
        "userfaultfd" | "uffd" if !process::can_watch_faults(Build::of(library).is_user_only) => {
            "the system call userfaultfd"
        }
        _ => return Ok(()),
    };
    if hip::HSA.loaded_path().is_none()
        || cxi::cache_disabled_by(Runtime::Hip, &cxi::environment).is_some()
    {
        return Ok(());
    }
    Err(format!(
        "{VARIABLE} is {monitor}, but this process cannot use {lack}, and libfabric would crash; \
         give the container that, or unset {VARIABLE}"
    ))
}

/// A warning about the monitor in use, with the fix.
pub(crate) fn drawback() -> Option<String> {
    (cxi::environment(VARIABLE)? == "memhooks").then(|| {
        format!("{VARIABLE} is memhooks, which can deadlock with GPU memory; unset {VARIABLE}")
    })
}
