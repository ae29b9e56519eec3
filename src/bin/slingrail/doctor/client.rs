//! Whether a client can import NIXL, and gets the build that suits its PyTorch.

use std::process::{Command, Stdio};

use serde::Deserialize;

use super::finding::Finding;
use crate::nixl;

const CHECK: &str = "import nixl";

#[derive(Deserialize)]
struct Import {
    package: Option<String>,
    /// What PyTorch was built for, and the package that suits that.
    torch: Option<String>,
    wanted: Option<String>,
    imported: Option<String>,
    error: Option<String>,
}

pub fn examine() -> Option<Finding> {
    let python = nixl::python()?;
    let mut command = Command::new(&python);
    let answer =
        command.args(["-c", include_str!("import_nixl.py")]).stdin(Stdio::null()).output().ok()?;
    let reinstall = "install NIXL again in that environment, with the packages that it needs";
    let python = python.display();
    // NIXL and PyTorch may print before and after the JSON line.
    let mut lines = answer.stdout.split(|&byte| byte == b'\n');
    let Some(import) = lines.find_map(|line| serde_json::from_slice::<Import>(line).ok()) else {
        let found = format!("{python} ended as it imported NIXL ({})", answer.status);
        return Some(Finding::problem(CHECK, found, reinstall));
    };
    let Import { package, torch, wanted, imported, error } = import;
    let (package, torch) = (package?, torch.unwrap_or_default());
    let cure = match wanted.as_deref() {
        Some("nixl_rocm") => {
            "install NIXL's build for ROCm, nixl_rocm, then run `slingrail install`".into()
        }
        Some(wanted) => {
            format!("run `pip install {}`, then `slingrail install`", wanted.replace('_', "-"))
        }
        None => reinstall.into(),
    };
    Some(match (imported, error) {
        (Some(imported), _)
            if wanted.is_some_and(|wanted| wanted != imported && imported != "nixl") =>
        {
            let found =
                format!("{python} imports {imported}, but its PyTorch is built for {torch}");
            Finding::warning(CHECK, found, cure)
        }
        (Some(imported), _) => Finding::ok(CHECK, format!("{python} imports {imported}")),
        (None, error) => {
            let error = error.unwrap_or_default().replace(char::is_control, " ");
            let beside =
                if torch.is_empty() { torch } else { format!(" beside a PyTorch for {torch}") };
            Finding::problem(
                CHECK,
                format!("{python} cannot import {package}{beside}: {error}"),
                cure,
            )
        }
    })
}
