//! Imports NIXL as a client in this environment would.

use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use serde::Deserialize;

#[derive(Deserialize)]
pub struct Import {
    /// The name that a client would import.
    pub package: Option<String>,
    /// What PyTorch was built for, and the package that suits that.
    pub torch: Option<String>,
    pub wanted: Option<String>,
    /// The build that `package` turned out to be.
    pub imported: Option<String>,
    pub error: Option<String>,
}

/// `None` if Python cannot be started, and an error if it ends without an answer.
pub fn run(python: &Path) -> Option<Result<Import, ExitStatus>> {
    let mut command = Command::new(python);
    let answer =
        command.args(["-c", include_str!("import_nixl.py")]).stdin(Stdio::null()).output().ok()?;
    // NIXL and PyTorch may print before and after the JSON line.
    let mut lines = answer.stdout.split(|&byte| byte == b'\n');
    Some(lines.find_map(|line| serde_json::from_slice(line).ok()).ok_or(answer.status))
}
