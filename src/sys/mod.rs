//! Raw bindings, the run-time loading of the libraries behind them, and calls into the kernel.

pub mod affinity;
mod cache;
pub mod checked_copy;
pub mod cuda;
pub mod descriptors;
pub mod files;
pub mod fork;
pub mod hip;
pub mod libfabric;
pub mod library;
pub mod loaded;
pub mod local_socket;
pub mod logging;
pub mod maps;
pub mod network;
mod openmp;
pub mod pages;
pub mod process;
pub mod racy;
pub mod scatter;
pub mod signals;
pub(crate) mod soname;
pub mod status_socket;
pub mod task;
pub mod tcp;
pub mod threads;
pub mod waker;
