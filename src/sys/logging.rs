//! `tracing`'s macros, for the library to use in their place.
//!
//! They delay a fork, since a child that inherited the subscriber's lock would hang in its first line.

macro_rules! event {
    ($level:ident, $($words:tt)*) => {{
        let _delay = $crate::sys::fork::delay();
        tracing::event!(tracing::Level::$level, $($words)*)
    }};
}

macro_rules! debug {
    ($($words:tt)*) => { $crate::sys::logging::event!(DEBUG, $($words)*) };
}

macro_rules! info {
    ($($words:tt)*) => { $crate::sys::logging::event!(INFO, $($words)*) };
}

// The name `warn` is also that of a built-in attribute.
macro_rules! warning {
    ($($words:tt)*) => { $crate::sys::logging::event!(WARN, $($words)*) };
}

macro_rules! error {
    ($($words:tt)*) => { $crate::sys::logging::event!(ERROR, $($words)*) };
}

pub(crate) use {debug, error, event, info, warning as warn};
