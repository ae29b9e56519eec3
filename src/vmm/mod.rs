//! GPU memory built with the virtual memory management API of HIP or CUDA.
//!
//! Four layers each own what they hold, and give all of it back on a drop or a failure:
//!
//! | Layer | Types | Use it to |
//! |---|---|---|
//! | 1 | [`Allocation`] | own physical memory that has no address |
//! | 2 | [`Reservation`], [`Mapping`] | place allocations at fixed addresses, and swap them |
//! | 3 | [`Allocator`], [`Buffer`] | get usable memory in one step |
//! | 4 | [`Pool`], [`Block`] | allocate within a budget, and free without waiting for the GPU |
//!
//! A [`Window`] keeps addresses fixed while the buffers behind them change, by copying small
//! buffers and remapping large ones.
//!
//! Each type that has memory at an address implements [`Memory`](crate::Memory). An engine holds an
//! `Arc` of the value while it is registered or in a transfer, and every call that unmaps or remaps
//! needs `&mut` or ownership, so pages cannot change under a transfer.
//!
//! ```no_run
//! # fn main() -> Result<(), slingrail::DeviceError> {
//! use slingrail::{Device, Memory, Runtime, vmm::Allocator};
//!
//! let allocator = Allocator::new(&Device::new(Runtime::Hip, 0)?)?;
//! let buffer = allocator.allocate(3 << 20)?;
//! buffer.write(0, b"keys and values")?;
//! println!("{} bytes at {:#x}", buffer.size(), buffer.address());
//! # Ok(()) }
//! ```

mod allocation;
mod allocator;
mod costs;
mod mapping;
mod pool;
mod reservation;
mod support;
mod window;

pub use allocation::Allocation;
pub use allocator::{Allocator, Buffer};
pub use costs::Cutoff;
pub use mapping::Mapping;
pub use pool::{Block, Budget, Pool};
pub use reservation::Reservation;
pub use window::Window;

pub use crate::device::{Access, Stream, StreamState};
