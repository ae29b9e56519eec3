//! Adds variables to the environment while other threads may be reading it.
//!
//! libfabric has no other switch for some settings. `setenv` would free the list that a `getenv` on
//! another thread is walking. So a longer copy takes its place, and the old list is never freed.

use std::ffi::{CString, c_char};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::{fork, logging};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
}

fn list() -> &'static AtomicPtr<*mut c_char> {
    // SAFETY: it is an aligned pointer that lives as long as the process.
    unsafe { AtomicPtr::from_ptr(&raw mut environ) }
}

/// # Safety
///
/// `list` is null, or an environment's list that stays as it is meanwhile.
unsafe fn entries(list: *mut *mut c_char) -> Vec<*mut c_char> {
    // SAFETY: the caller's promise, and the list ends with a null.
    let entry =
        |index| (!list.is_null()).then(|| unsafe { *list.add(index) }).filter(|it| !it.is_null());
    (0..).map_while(entry).collect()
}

/// Gives a variable a value unless it has one. Returns whether it did.
pub(crate) fn set_default(name: &str, value: &str) -> bool {
    let _delay = fork::delay();
    let Ok(entry) = CString::new(format!("{name}={value}")) else { return false };
    loop {
        let old = list().load(Acquire);
        if std::env::var_os(name).is_some() {
            return false;
        }
        // SAFETY: this reads the list as `getenv` does, so whoever changes it in place must allow for that.
        let mut longer = unsafe { entries(old) };
        longer.extend([entry.as_ptr().cast_mut(), std::ptr::null_mut()]);
        if list().compare_exchange(old, longer.as_mut_ptr(), AcqRel, Acquire).is_ok() {
            std::mem::forget((longer, entry));
            logging::info!("setting {name}={value}");
            return true;
        }
    }
}

#[test]
fn a_list_that_another_thread_is_reading_stays_as_it_was() {
    assert!(set_default("ENVIRONMENT_TEST_FIRST", "1"));
    let held = list().load(Acquire);
    // SAFETY: the list is one of ours, which is what this test is about.
    let before = unsafe { entries(held) };
    (0..200).for_each(|number| assert!(set_default(&format!("ENVIRONMENT_TEST_{number}"), "a")));
    // SAFETY: as above.
    assert_eq!(unsafe { entries(held) }, before);
    assert!(!set_default("ENVIRONMENT_TEST_7", "b"));
    assert_eq!(std::env::var("ENVIRONMENT_TEST_7").as_deref(), Ok("a"));
}
