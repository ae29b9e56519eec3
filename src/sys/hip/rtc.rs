//! hiprtc, HIP's run-time compiler. No package at hand has its header, so a test calls the real
//! library through these declarations instead.

use std::ffi::{c_char, c_int, c_void};

pub type Program = *mut c_void;

pub const SUCCESS: c_int = 0;

crate::sys::library::functions! {
    pub fn hiprtcCreateProgram(
        program: *mut Program,
        source: *const c_char,
        name: *const c_char,
        header_count: c_int,
        headers: *const *const c_char,
        header_names: *const *const c_char,
    ) -> c_int;
    pub fn hiprtcCompileProgram(
        program: Program,
        option_count: c_int,
        options: *const *const c_char,
    ) -> c_int;
    pub fn hiprtcGetProgramLogSize(program: Program, size: *mut usize) -> c_int;
    pub fn hiprtcGetProgramLog(program: Program, log: *mut c_char) -> c_int;
    pub fn hiprtcGetCodeSize(program: Program, size: *mut usize) -> c_int;
    pub fn hiprtcGetCode(program: Program, code: *mut c_char) -> c_int;
    pub fn hiprtcDestroyProgram(program: *mut Program) -> c_int;
}
