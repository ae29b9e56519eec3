//! Everything that the program prints: results on stdout, warnings and errors on stderr.
//!
//! Commands never use `println!`, which panics when the reader has gone.

use std::cell::Cell;
use std::env;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::process::ExitCode;

use clap::builder::styling::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use slingrail::topology::text::is_printable;

use crate::failure::Failure;

pub const HEADING: Style = Style::new().bold();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub const ERROR: Style = AnsiColor::Red.on_default().bold();

const ESCAPE: char = '\x1b';

/// Styles text for one stream, or leaves it plain.
#[derive(Clone, Copy)]
pub struct Painter {
    colour: bool,
}

impl Painter {
    fn for_stream(stream: &impl IsTerminal) -> Self {
        let declined = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|term| term == "dumb");
        Self { colour: stream.is_terminal() && !declined }
    }

    pub fn paint(self, style: Style, text: impl Display) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.to_string() }
    }

    /// Text quotes variables, paths and peers, so only line ends, tabs and our own styles are kept as codes.
    fn finish(self, text: &str) -> String {
        let ours = [HEADING, FAINT, GOOD, WARNING, ERROR].map(|it| format!("{it}{it:#}")).concat();
        let is_style = |rest: &str| {
            self.colour && ours.split(ESCAPE).skip(1).any(|code| rest.starts_with(code))
        };
        let kept = |(at, letter): (usize, char)| match letter {
            '\n' | '\t' => letter,
            ESCAPE if is_style(&text[at + 1..]) => letter,
            _ if is_printable(letter) => letter,
            _ => char::REPLACEMENT_CHARACTER,
        };
        text.char_indices().map(kept).collect()
    }
}

pub struct Output {
    json: bool,
    reported: Cell<bool>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, reported: Cell::new(false) }
    }

    pub fn is_json(&self) -> bool {
        self.json
    }

    /// Prints a command's result: `value` under `--json`, or else what `text` makes.
    pub fn report(
        &self,
        value: &impl Serialize,
        text: impl FnOnce(Painter) -> String,
    ) -> Result<(), Failure> {
        self.reported.set(true);
        let mut stdout = io::stdout().lock();
        let text = if self.json {
            let json = serde_json::to_string_pretty(value).map_err(|error| {
                Failure::Failed(format!("cannot write the result as JSON: {error}"))
            })?;
            escape_unprintable(&json)
        } else {
            let painter = Painter::for_stream(&stdout);
            painter.finish(&text(painter))
        };
        match writeln!(stdout, "{}", text.trim_end()).and_then(|()| stdout.flush()) {
            // A reader such as `head` has all that it wants.
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                Err(Failure::Failed(format!("cannot write the result: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// A progress bar on stderr. It stays hidden unless that is a terminal.
    pub fn progress(&self, steps: usize) -> ProgressBar {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {wide_msg}");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
        ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear)
    }

    pub fn note(&self, message: impl Display) {
        print_to_stderr(HEADING, "note:", message);
    }

    pub fn warn(&self, message: impl Display) {
        print_to_stderr(WARNING, "warning:", message);
    }

    /// Prints the error. Under `--json`, it also stands in for a result that was never printed.
    pub fn fail(&self, failure: &Failure) {
        print_to_stderr(ERROR, "error:", failure);
        if self.json && !self.reported.get() {
            let _ = self
                .report(&serde_json::json!({ "error": failure.to_string() }), |_| String::new());
        }
    }
}

/// serde_json escapes only the control characters of ASCII.
fn escape_unprintable(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for letter in json.chars() {
        match letter == '\n' || is_printable(letter) {
            true => escaped.push(letter),
            false => escaped += &format!("\\u{:04x}", u32::from(letter)),
        }
    }
    escaped
}

/// clap would print the arguments that it quotes with their control characters.
pub fn fail_usage(error: &clap::Error) -> ExitCode {
    let _ = write!(io::stderr(), "{}", plain(|_| error.render().to_string()));
    ExitCode::from(2)
}

/// Text with no styles, as for a file.
pub fn plain(text: impl FnOnce(Painter) -> String) -> String {
    let painter = Painter { colour: false };
    painter.finish(&text(painter))
}

fn print_to_stderr(style: Style, label: &str, message: impl Display) {
    let mut stderr = io::stderr().lock();
    let label = Painter::for_stream(&stderr).paint(style, label);
    let message = plain(|_| message.to_string());
    // There is nowhere left to report a failure to write here.
    let _ = writeln!(stderr, "{label} {message}");
}
