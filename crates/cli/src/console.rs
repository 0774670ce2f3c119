//! Results go to standard output, and all else to standard error.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;

use cloister_client::{ErrorKind, SIMULATION_WARNING};
use cloister_owner::Error;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Console {
    pub json: bool,
    /// If the result is a server's answer: the version of the model that gave it.
    pub version: Option<u64>,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    #[serde(flatten)]
    answer: &'a T,
    version: u64,
}

impl Console {
    /// The console for an answer of that version. Beside a text, the version is a note.
    pub fn answered_by(self, model: &str, version: Option<u64>) -> Self {
        if let Some(version) = version.filter(|_| !self.json && self.version != version) {
            note(format_args!("answered by {model}, version {version}"));
        }
        Self { version, ..self }
    }

    /// Prints a result, as JSON or as text.
    pub fn result(self, json: &impl Serialize, text: impl FnOnce() -> String) -> Result<(), Error> {
        let mut out = BufWriter::new(io::stdout().lock());
        let written = match self.json {
            true => {
                let mut writer = serde_json::Serializer::with_formatter(&mut out, PrintableJson);
                let written = match self.version {
                    Some(version) => Versioned { answer: json, version }.serialize(&mut writer),
                    None => json.serialize(&mut writer),
                };
                written.map_err(io::Error::from)
            }
            false => out.write_all(printable(&text()).trim_end().as_bytes()),
        };
        printed(written.and_then(|()| writeln!(out)).and_then(|()| out.flush()))
    }
}

/// Also escapes the control characters that JSON allows in a string.
struct PrintableJson;

impl serde_json::ser::Formatter for PrintableJson {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let mut done = 0;
        for (at, control) in text.char_indices().filter(|(_, c)| c.is_control()) {
            write!(out, "{}\\u{:04x}", &text[done..at], u32::from(control))?;
            done = at + control.len_utf8();
        }
        out.write_all(&text.as_bytes()[done..])
    }
}

/// Prints a piece of a model's answer at once, with no control character but tabs and line feeds.
/// Returns whether the output is still being read.
pub fn stream(text: &str) -> Result<bool, Error> {
    let (mut out, text) = (io::stdout().lock(), Vec::from_iter(text.split('\t').map(printable)));
    let written = out.write_all(text.join("\t").as_bytes()).and_then(|()| out.flush());
    let is_read = written.is_ok();
    printed(written).map(|()| is_read)
}

/// Asks for a line of input.
pub fn invite(sign: &str) {
    let _ = write!(io::stderr(), "{sign}");
}

/// Prints a file's bytes unchanged, except on a terminal, where control characters are escaped.
pub fn bytes(bytes: &[u8]) -> Result<(), Error> {
    let mut out = io::stdout().lock();
    let written = match out.is_terminal() {
        true => out.write_all(printable(&String::from_utf8_lossy(bytes)).as_bytes()),
        false => out.write_all(bytes),
    };
    printed(written.and_then(|()| out.flush()))
}

pub fn printed(written: io::Result<()>) -> Result<(), Error> {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(ErrorKind::System, format!("cannot print the result: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn note(message: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&message.to_string()));
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

pub fn warn_if_simulated(simulated: bool) {
    if simulated {
        warn(SIMULATION_WARNING);
    }
}

pub fn note_key(path: &Path, is_new: bool) {
    if is_new {
        note(format_args!("made the key {}: keep it off the host, and back it up", path.display()));
    }
}

/// Creates a progress bar, which shows only on a terminal.
pub fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

pub fn advance(bar: &ProgressBar, done: u64, total: u64) {
    bar.set_length(total);
    bar.set_position(done);
}

/// Escapes control characters. Names and labels come from files and servers, and must not be able
/// to control a terminal.
pub fn printable(text: &str) -> String {
    let shown = |c: char| {
        if c.is_control() && c != '\n' { c.escape_default().collect() } else { String::from(c) }
    };
    text.chars().map(shown).collect()
}
