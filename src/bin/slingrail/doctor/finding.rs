//! The result of one check. Every warning and problem must name a cure.

use std::fmt::Display;

use serde::Serialize;

use crate::output::{ERROR, GOOD, HEADING, Painter, WARNING};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    check: &'static str,
    pub level: Level,
    found: String,
    cure: Option<String>,
}

impl Finding {
    pub fn ok(check: &'static str, found: impl Display) -> Self {
        Self { check, level: Level::Ok, found: found.to_string(), cure: None }
    }

    pub fn warning(check: &'static str, found: impl Display, cure: impl Display) -> Self {
        Self {
            check,
            level: Level::Warning,
            found: found.to_string(),
            cure: Some(cure.to_string()),
        }
    }

    pub fn problem(check: &'static str, found: impl Display, cure: impl Display) -> Self {
        Self { level: Level::Problem, ..Self::warning(check, found, cure) }
    }

    pub fn describe(&self, painter: Painter) -> String {
        let (style, label) = match self.level {
            Level::Ok => (GOOD, "ok     "),
            Level::Warning => (WARNING, "warning"),
            Level::Problem => (ERROR, "problem"),
        };
        // A line break in a quoted value must not look like the start of another finding.
        let indented = |text: &str| text.replace('\n', &format!("\n{:24}", ""));
        let (label, found) = (painter.paint(style, label), indented(&self.found));
        let mut text = format!("{label}  {:13}  {found}\n", self.check);
        if let Some(cure) = &self.cure {
            text += &format!("{:24}{} {}\n", "", painter.paint(HEADING, "cure:"), indented(cure));
        }
        text
    }
}

/// Splits a library error message into its cause and its cure, which follows the last semicolon.
pub fn cause_and_cure(message: impl Display, otherwise: &str) -> (String, String) {
    let message = message.to_string();
    let (cause, cure) = message.rsplit_once("; ").unwrap_or((&message, otherwise));
    (cause.into(), cure.into())
}
