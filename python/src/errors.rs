//! Maps the library's errors to Python exceptions.

use pyo3::prelude::*;
use slingrail::{DeviceError, Error};

pub type Result<T> = std::result::Result<T, Failure>;

/// An exception to raise, which can be constructed without the GIL.
pub enum Failure {
    /// The name of a class in `slingrail._errors`, and its message.
    Ours(&'static str, String),
    Python(PyErr),
}

pub fn invalid(message: String) -> Failure {
    Failure::Ours("ArgumentError", message)
}

pub fn closed(what: &str) -> Failure {
    Failure::Ours("ClosedError", format!("{what} been closed"))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        if let Error::Registration { name, cause } = error {
            return match Self::from(*cause) {
                Self::Ours(class, message) => Self::Ours(class, format!("{name:?}: {message}")),
                other => other,
            };
        }
        let class = match error {
            Error::Setting { .. }
            | Error::UnknownSetting(_)
            | Error::Topology(_)
            | Error::Profile(_) => "SettingError",
            Error::InvalidArgument(_) | Error::Limit { .. } => "ArgumentError",
            Error::Mismatch(_) => "MismatchError",
            Error::UnknownTensor(_) => "UnknownNameError",
            Error::IndexOutOfRange { .. } => "OutOfRangeError",
            Error::Store(_) => "StoreError",
            Error::PullTimedOut(_) => "WaitTimeoutError",
            Error::Metadata(_) => "MetadataError",
            Error::Device(_) | Error::StagingForbidden(_) | Error::StreamDeadlock => "DeviceError",
            Error::Library(_)
            | Error::NoProvider(_)
            | Error::Fabric { .. }
            | Error::Unreachable { .. }
            | Error::PullFailed(_)
            | Error::Stalled { .. } => "NetworkError",
            Error::PeerLost { .. } => "PeerLostError",
            Error::Refused { .. } => "RefusedError",
            Error::NotificationsFull(_) => "NotificationsFullError",
            Error::Cancelled(_) => "CancelledError",
            Error::Closed | Error::TensorsClosed => "ClosedError",
            _ => "Error",
        };
        Self::Ours(class, error.to_string())
    }
}

impl From<DeviceError> for Failure {
    fn from(error: DeviceError) -> Self {
        Error::from(error).into()
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Python(error) => error,
            Failure::Ours(class, message) => Python::attach(|py| {
                let made = py
                    .import("slingrail._errors")
                    .and_then(|it| it.call_method1(class, (message,)));
                made.map_or_else(|error| error, PyErr::from_value)
            }),
        }
    }
}
