//! `tracing`'s macros, for the library to use in their place.
//!
//! They delay a fork, since a child that inherited the subscriber's lock would hang in its first line.

macro_rules! event {
    ($level:ident, $($arguments:tt)*) => {{
        let _delay = $crate::sys::fork::delay();
        tracing::event!(tracing::Level::$level, $($arguments)*)
    }};
}

macro_rules! debug {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(DEBUG, $($arguments)*) };
}

macro_rules! info {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(INFO, $($arguments)*) };
}

// The name `warn` is also that of a built-in attribute.
macro_rules! warning {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(WARN, $($arguments)*) };
}

macro_rules! error {
    ($($arguments:tt)*) => { $crate::sys::logging::event!(ERROR, $($arguments)*) };
}

pub(crate) use {debug, error, event, info, warning as warn};
