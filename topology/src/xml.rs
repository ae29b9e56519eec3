//! Reads an XML export and rewrites it in the one form that every hwloc accepts.
//!
//! hwloc's built-in parser knows only what `lstopo` writes, gives no reason when it refuses a file,
//! and crashes on some damaged ones. So a full XML parser sees the file first.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use quick_xml::Reader;
use quick_xml::escape::partial_escape;
use quick_xml::events::{BytesStart, Event};

use crate::Error;
use crate::address::parse_hex;
use crate::text::printable;

const MAX_FILE_BYTES: u64 = 64 << 20;
/// hwloc recurses once a level. Real machines need about twenty.
const MAX_DEPTH: usize = 100;
/// hwloc sizes its bitmaps by the largest CPU and NUMA node number.
const MAX_OS_INDEX: u32 = 1 << 20;
/// The only `info` elements that we read. Given the board's name, recent hwloc tries its own repair
/// of the EX235a, and prints a banner where that fails.
const KEPT_INFOS: [&str; 2] = ["DMIProductName", "PCIDevice"];

type Attributes = BTreeMap<String, String>;

/// A well-formed export, reduced to its objects and their `info` elements.
pub(crate) struct Export {
    pub xml: String,
    /// The XML format's version, which is absent in format 1.
    pub version: Option<String>,
}

impl Export {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::TooLarge { path: path.into() });
        }
        let text = decode(&bytes);
        let mut reader = Reader::from_str(&text);
        rewrite(&mut reader).map_err(|fault| {
            let path = path.into();
            let (before, after) =
                text.as_bytes().split_at(text.len().min(reader.buffer_position() as usize));
            let cut_short =
                after.trim_ascii().is_empty() && !text.trim_end().ends_with("</topology>");
            match fault {
                Fault::Foreign(reason) => Error::Foreign { path, reason: printable(&reason) },
                Fault::Damaged(reason) if !cut_short => {
                    let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
                    Error::Damaged { path, reason: format!("line {line}: {}", printable(&reason)) }
                }
                Fault::Damaged(_) | Fault::Truncated => Error::Truncated { path },
            }
        })
    }

    /// The format's version, if it is one that only recent hwloc libraries read.
    pub fn recent_format(&self) -> Option<&str> {
        self.version.as_deref().filter(|version| !version.starts_with("2."))
    }
}

enum Fault {
    Truncated,
    Foreign(String),
    Damaged(String),
}

fn damaged(reason: impl ToString) -> Fault {
    Fault::Damaged(reason.to_string())
}

/// Decodes UTF-8, or UTF-16 after a byte-order mark.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

fn rewrite(reader: &mut Reader<&[u8]>) -> Result<Export, Fault> {
    reader.config_mut().expand_empty_elements = true;
    let version = read_root(reader)?;
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
    xml += &match &version {
        Some(version) => {
            format!("<!DOCTYPE topology SYSTEM \"hwloc2.dtd\">\n<topology version=\"{version}\">\n")
        }
        None => "<!DOCTYPE topology SYSTEM \"hwloc.dtd\">\n<topology>\n".to_owned(),
    };
    copy_objects(reader, &mut xml)?;
    xml += "</topology>\n";
    expect_end(reader)?;
    Ok(Export { xml, version })
}

/// Reads up to `<topology>` and returns its format version.
fn read_root(reader: &mut Reader<&[u8]>) -> Result<Option<String>, Fault> {
    let mut begun = false;
    let root = loop {
        match reader.read_event() {
            Ok(Event::Start(root)) => break root,
            Ok(Event::Text(text)) if text.trim_ascii().is_empty() => {}
            Ok(Event::Decl(_) | Event::DocType(_) | Event::Comment(_) | Event::PI(_)) => {
                begun = true
            }
            Ok(Event::Eof) if !begun => return Err(Fault::Foreign("it is empty".into())),
            Ok(Event::Eof) | Err(quick_xml::Error::Syntax(_)) => return Err(Fault::Truncated),
            _ => return Err(Fault::Foreign("it is not XML".into())),
        }
    };
    if root.name().as_ref() != b"topology" {
        let name = String::from_utf8_lossy(root.name().into_inner());
        return Err(Fault::Foreign(format!("its root element is <{name:.40}>")));
    }
    let Some(version) = attributes(&root)?.remove("version") else {
        return Ok(None);
    };
    let numbers: Result<Vec<u16>, _> = version.split('.').map(str::parse).collect();
    match numbers.as_deref() {
        Ok([0 | 1, _]) => Ok(None),
        Ok([major, minor]) => Ok(Some(format!("{major}.{minor}"))),
        _ => Err(Fault::Foreign(format!("its format version is \"{version:.40}\""))),
    }
}

/// Copies the tree of objects, up to `</topology>`.
fn copy_objects(reader: &mut Reader<&[u8]>, xml: &mut String) -> Result<(), Fault> {
    let mut depth = 0;
    let mut has_machine = false;
    loop {
        match reader.read_event().map_err(damaged)? {
            Event::Start(element) if element.name().as_ref() == b"object" => {
                let mut object = attributes(&element)?;
                let kind = object.remove("type").ok_or_else(|| damaged("an object has no type"))?;
                if (depth == 0) != matches!(&*kind, "Machine" | "System")
                    || (depth == 0 && has_machine)
                {
                    return Err(damaged("the objects must form one tree, under one Machine"));
                }
                has_machine = true;
                if has_wide_domain(&object) {
                    reader.read_to_end(element.name()).map_err(damaged)?;
                    continue;
                }
                depth += 1;
                if depth > MAX_DEPTH {
                    return Err(damaged(format!("objects nest more than {MAX_DEPTH} deep")));
                }
                check_object(&kind, &mut object)?;
                // hwloc needs the type before any other attribute.
                write_tag(xml, &format!("object type=\"{}\"", escape(&kind)), &object, ">\n");
            }
            Event::Start(element) => {
                if depth > 0 && element.name().as_ref() == b"info" {
                    let info = attributes(&element)?;
                    if info.get("name").is_some_and(|name| KEPT_INFOS.contains(&name.as_str())) {
                        write_tag(xml, "info", &info, "/>\n");
                    }
                }
                reader.read_to_end(element.name()).map_err(damaged)?;
            }
            Event::End(_) if depth > 0 => {
                depth -= 1;
                *xml += "</object>\n";
            }
            Event::End(_) if has_machine => return Ok(()),
            Event::End(_) => return Err(Fault::Foreign("it describes no machine".into())),
            Event::Eof => return Err(Fault::Truncated),
            _ => {}
        }
    }
}

/// Refuses exports joined end to end, since only one of the machines would be read.
fn expect_end(reader: &mut Reader<&[u8]>) -> Result<(), Fault> {
    loop {
        match reader.read_event() {
            Ok(Event::Start(_)) => return Err(damaged("another document follows the topology")),
            Ok(Event::Eof) | Err(_) => return Ok(()),
            Ok(_) => {}
        }
    }
}

/// hwloc 2 cannot hold a PCI domain beyond 16 bits, as Intel VMD gives to disks, and complains.
fn has_wide_domain(object: &Attributes) -> bool {
    ["pci_busid", "bridge_pci"]
        .iter()
        .filter_map(|&name| parse_hex(object.get(name)?.split_once(':')?.0))
        .any(|domain| domain > u16::MAX.into())
}

/// Refuses or repairs the attributes that hwloc would trust and then crash on or misread.
fn check_object(kind: &str, object: &mut Attributes) -> Result<(), Fault> {
    for (name, value) in object.iter() {
        let valid = match name.as_str() {
            "pci_busid" => value.parse::<crate::PciAddress>().is_ok(),
            name if name.ends_with("cpuset") || name.ends_with("nodeset") => is_bitmap(value),
            _ => true,
        };
        if !valid {
            return Err(damaged(format!("\"{value:.40}\" is not a valid {name:.40}")));
        }
    }
    let os_index = object.get("os_index").and_then(|index| index.parse::<u32>().ok());
    if matches!(kind, "PU" | "NUMANode") && os_index.is_none_or(|index| index >= MAX_OS_INDEX) {
        return Err(damaged(format!("a {kind} needs an os_index below {MAX_OS_INDEX}")));
    }
    if kind == "PCIDev" && !(object.contains_key("pci_busid") && object.contains_key("pci_type")) {
        return Err(damaged("a PCIDev needs a pci_busid and a pci_type"));
    }
    for set in ["cpuset", "nodeset"] {
        if let Some(value) = object.get(set).cloned() {
            object.entry(format!("complete_{set}")).or_insert(value);
        }
    }
    Ok(())
}

/// Whether `text` is like `0x000000ff,,0x0`, where a word of zeros in the middle may be left out.
fn is_bitmap(text: &str) -> bool {
    let is_word = |word: &str| {
        word.is_empty() || parse_hex(word.strip_prefix("0x").unwrap_or(word)).is_some()
    };
    let finite = text.strip_prefix("0xf...f,").unwrap_or(text);
    let has_ends = !finite.is_empty() && !text.starts_with(',') && !text.ends_with(',');
    text == "0xf...f" || (has_ends && finite.split(',').all(is_word))
}

fn attributes(element: &BytesStart<'_>) -> Result<Attributes, Fault> {
    let mut found = Attributes::new();
    // The parser's own check for repeated names takes quadratic time.
    for attribute in element.attributes().with_checks(false) {
        let attribute = attribute.map_err(damaged)?;
        let name = String::from_utf8_lossy(attribute.key.as_ref());
        // hwloc stops reading a tag's attributes at any other name.
        if name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_') {
            found.insert(
                name.into_owned(),
                attribute.unescape_value().map_err(damaged)?.trim().to_owned(),
            );
        }
    }
    Ok(found)
}

fn write_tag(xml: &mut String, start: &str, attributes: &Attributes, end: &str) {
    *xml += "<";
    *xml += start;
    for (name, value) in attributes {
        *xml += &format!(" {name}=\"{}\"", escape(value));
    }
    *xml += end;
}

/// Escapes with the few entities that hwloc knows, which leave out `&apos;`.
fn escape(value: &str) -> String {
    partial_escape(printable(value)).replace('"', "&quot;")
}
