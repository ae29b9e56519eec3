//! The NIXL backend: `shim.cpp` translates C++ types, `exports` the pointers, and `backend` does the rest.

mod backend;
mod exports;
mod host;
mod log;
mod status;
