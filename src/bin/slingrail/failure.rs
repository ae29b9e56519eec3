//! The ways in which a command fails, each with its exit code.

use std::process::ExitCode;

/// Why a command failed. The text names the cause and the cure.
#[derive(Debug, thiserror::Error)]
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

impl Failure {
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self {
            Self::Failed(_) => 1,
            Self::BadInput(_) => 2,
            Self::Missing(_) => 3,
        })
    }
}
