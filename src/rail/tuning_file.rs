//! The file that `slingrail tune` writes and the setting `profile` loads.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use slingrail_topology::text::printable;
use toml::Spanned;

use crate::error::{Error, Result};
use crate::fabric::Tuning;
use crate::sys::logging;

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 64 << 10;

/// A number that is left out keeps its default.
type Number = Option<Spanned<u64>>;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TuningFile {
    #[serde(rename = "version")]
    _version: u64,
    provider: String,
    hardware: Option<String>,
    threads: Number,
    operation_bytes: Number,
    window_bytes: Number,
    window_messages: Number,
    pack_below_bytes: Number,
    retry_seconds: Number,
}

/// The hardware description that a profile is tied to, besides its provider.
pub(crate) fn hardware(nics: usize) -> String {
    let cpus = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    format!("{}, NICs: {nics}", model.map_or(std::env::consts::ARCH, |(_, model)| model.trim()))
}

fn value(number: &Number) -> Option<usize> {
    number.as_ref().map(|number| *number.get_ref() as usize)
}

impl TuningFile {
    pub fn load(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let parsed = match (read, str::from_utf8(&bytes)) {
            (Err(error), _) => Err(error.to_string()),
            (Ok(len), _) if len as u64 > MAX_BYTES => Err("it is larger than 64 KiB".into()),
            (_, Err(_)) => Err("it is not UTF-8; save it as that".into()),
            (_, Ok(text)) => Self::parse(text.trim_start_matches('\u{feff}')),
        };
        parsed.map_err(|reason| Error::Profile(format!("{path:?}: {reason}")))
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Spanned<u64>,
        }
        let at = |offset: usize, reason: &str| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            let reason = printable(reason);
            format!("line {line}: {reason}; correct it, or run `slingrail tune` again")
        };
        let explain =
            |error: toml::de::Error| at(error.span().map_or(0, |span| span.start), error.message());
        let Versioned { version } = toml::from_str(text).map_err(explain)?;
        if *version.get_ref() != VERSION {
            let reason =
                format!("it has version {}, and this release reads {VERSION}", version.get_ref());
            return Err(at(version.span().start, &reason));
        }
        let file: Self = toml::from_str(text).map_err(explain)?;
        let limits: [(&str, &Number, RangeInclusive<u64>); 6] = [
            ("threads", &file.threads, 1..=64),
            ("operation_bytes", &file.operation_bytes, 4096..=64 << 20),
            ("window_bytes", &file.window_bytes, 256 << 10..=1 << 30),
            ("window_messages", &file.window_messages, 1..=64),
            ("pack_below_bytes", &file.pack_below_bytes, 0..=256 << 10),
            ("retry_seconds", &file.retry_seconds, 0..=600),
        ];
        for (name, number, range) in limits {
            if let Some(number) = number.as_ref().filter(|number| !range.contains(number.get_ref()))
            {
                let reason = format!("{name} takes {} to {}", range.start(), range.end());
                return Err(at(number.span().start, &reason));
            }
        }
        Ok(file)
    }

    /// Whether the file applies to `provider`. Warns if it was measured on another provider or
    /// hardware.
    pub fn suits(&self, provider: &str, nics: usize) -> bool {
        let (theirs, ours) = (self.hardware.as_ref(), hardware(nics));
        let is_for_provider = self.provider.eq_ignore_ascii_case(provider);
        if !is_for_provider {
            logging::warn!(
                "the profile is ignored, since it is for {:?} and this engine uses {provider}; run `slingrail tune` here",
                self.provider
            );
        } else if let Some(theirs) = theirs.filter(|&theirs| *theirs != ours) {
            logging::warn!(
                "the profile was measured on other hardware ({theirs:?}, and this is {ours:?}); run `slingrail tune` here"
            );
        }
        is_for_provider
    }

    pub fn threads(&self) -> Option<usize> {
        value(&self.threads)
    }

    pub fn apply(&self, tuning: &mut Tuning, largest_operation: usize) {
        for (number, field) in [
            (&self.operation_bytes, &mut tuning.operation_bytes),
            (&self.window_bytes, &mut tuning.window_bytes),
            (&self.window_messages, &mut tuning.window_messages),
            (&self.pack_below_bytes, &mut tuning.pack_below),
        ] {
            *field = value(number).unwrap_or(*field);
        }
        tuning.operation_bytes = tuning.operation_bytes.min(largest_operation);
        if let Some(seconds) = value(&self.retry_seconds) {
            tuning.retry_window = Duration::from_secs(seconds as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "# measured\nversion = 1\nprovider = \"tcp\"\nthreads = 3\nwindow_bytes = 1_048_576\n";

    fn load(bytes: impl AsRef<[u8]>) -> Result<TuningFile> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        TuningFile::load(file.path())
    }

    #[test]
    fn another_editors_copy_reads_the_same() {
        let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
        for text in [CLEAN, &windows, CLEAN.trim_end(), &CLEAN.replace(" = ", "\t=  ")] {
            let (file, mut tuning) = (load(text).unwrap(), crate::fabric::HOST.tuning);
            file.apply(&mut tuning, 8192);
            assert_eq!((file.threads(), tuning.window_bytes), (Some(3), 1 << 20));
            assert_eq!((tuning.operation_bytes, tuning.pack_below), (8192, 8192));
        }
    }

    #[test]
    fn a_malformed_one_names_its_line() {
        for (from, to, words) in [
            ("version = 1", "version = 2\nnew = 1", "line 2: it has version 2"),
            ("version = 1\n", "", "missing field `version`"),
            ("threads = 3", "threads = 0", "line 4: threads takes 1 to 64"),
            ("threads = 3", "threads = -3", "line 4"),
            ("threads = 3", "threads = many", "line 4"),
            ("window_bytes", "windows_bytes", "line 5: unknown field `windows_bytes`"),
            ("\"tcp\"", "\u{201c}tcp\u{201d}", "line 3"),
        ] {
            let message =
                load(CLEAN.replace(from, to).replace('\n', "\r\n")).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn what_is_no_profile_is_refused_with_the_cause() {
        let utf16: Vec<u8> =
            format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(load(utf16).unwrap_err().to_string().contains("not UTF-8"));
        for (path, words) in [("/dev/zero", "64 KiB"), ("/", "directory"), ("/absent", "No such")] {
            assert!(TuningFile::load(Path::new(path)).unwrap_err().to_string().contains(words));
        }
    }
}
