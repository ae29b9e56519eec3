//! The ways in which a command fails, each with its exit code.

use std::process::ExitCode;

use serde::{Deserialize, Serialize};

/// Why a command failed. The text names the cause and the cure.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Failure {
    /// The work or a check failed.
    #[error("{0}")]
    Failed(String),
    /// A bad argument, setting or input file.
    #[error("{0}")]
    BadInput(String),
    /// Something that the command needs is not installed.
    #[error("{0}")]
    Missing(String),
}

impl From<slingrail::Error> for Failure {
    fn from(error: slingrail::Error) -> Self {
        use slingrail::Error::{
            InvalidArgument, Library, Profile, Setting, Topology, UnknownSetting,
        };
        let text = error.to_string();
        match error {
            Setting { .. } | UnknownSetting(_) | Topology(_) | Profile(_) | InvalidArgument(_) => {
                Self::BadInput(text)
            }
            Library(_) => Self::Missing(text),
            _ => Self::Failed(text),
        }
    }
}

impl From<slingrail::DeviceError> for Failure {
    fn from(error: slingrail::DeviceError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Failure {
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Failed(_) => 1,
            Self::BadInput(_) => 2,
            Self::Missing(_) => 3,
        })
    }
}
