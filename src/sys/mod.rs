//! Raw bindings, and the run-time loading of the libraries behind them.

pub mod cuda;
pub mod hip;
pub mod library;
