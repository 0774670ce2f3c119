//! The text of a cfg file: sections of `key=value` lines.

use std::collections::HashMap;

const MAX_SECTIONS: usize = 5000;
/// No size or count in a real network comes near it.
const MAX_NUMBER: i64 = 1 << 20;

pub(super) struct Section {
    pub kind: String,
    pub line: usize,
    /// Each key's line and value.
    options: HashMap<String, (usize, String)>,
}

/// Splits a cfg into sections. As in Darknet, white space is ignored, and the first of repeated
/// keys wins.
pub(super) fn parse(text: &str) -> Result<Vec<Section>, String> {
    let mut sections: Vec<Section> = Vec::new();
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let mut line = line.split(['#', ';']).next().unwrap_or_default().to_owned();
        line.retain(|character| !cloister_text::is_padding(character));
        if let Some(kind) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            sections.push(Section {
                kind: kind.to_ascii_lowercase(),
                line: number,
                options: HashMap::new(),
            });
        } else if let (Some((key, value)), Some(section)) =
            (line.split_once('='), sections.last_mut())
        {
            section.options.entry(key.to_ascii_lowercase()).or_insert((number, value.into()));
        } else if !line.is_empty() {
            return Err(format!("line {number} is neither a [section] nor a key=value in one"));
        }
        if sections.len() > MAX_SECTIONS {
            return Err(format!("it has over {MAX_SECTIONS} layers"));
        }
    }
    Ok(sections)
}

impl Section {
    pub fn text(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(|(_, value)| value.as_str())
    }

    /// Lists each key with its line, in the order of the file.
    pub fn keys(&self) -> Vec<(usize, &str)> {
        let mut keys =
            Vec::from_iter(self.options.iter().map(|(key, (line, _))| (*line, &key[..])));
        keys.sort_unstable();
        keys
    }

    /// Parses a comma-separated list, which is empty if the key is missing.
    pub fn numbers(&self, key: &str) -> Result<Vec<f32>, String> {
        let entries =
            self.text(key).unwrap_or_default().split(',').filter(|entry| !entry.is_empty());
        let number = |entry: &str| entry.parse().ok().filter(|number: &f32| number.is_finite());
        entries
            .map(|entry| number(entry).ok_or_else(|| format!("{key}: {entry:?} is not a number")))
            .collect()
    }

    pub fn integers(&self, key: &str) -> Result<Vec<i64>, String> {
        let whole = |number: f32| match number as i64 {
            whole if whole as f32 == number && (-MAX_NUMBER..=MAX_NUMBER).contains(&whole) => {
                Ok(whole)
            }
            _ => Err(format!("{key}: {number} is not a whole number within {MAX_NUMBER}")),
        };
        self.numbers(key)?.into_iter().map(whole).collect()
    }

    pub fn number(&self, key: &str, default: f32) -> Result<f32, String> {
        single(key, &self.numbers(key)?, default)
    }

    /// Parses an integer that is zero or more.
    pub fn count(&self, key: &str, default: usize) -> Result<usize, String> {
        let count = single(key, &self.integers(key)?, default as i64)?;
        count.try_into().map_err(|_| format!("{key} is negative"))
    }

    pub fn size(&self, key: &str, default: usize) -> Result<usize, String> {
        Some(self.count(key, default)?)
            .filter(|&size| size > 0)
            .ok_or_else(|| format!("{key} must be given, and above zero"))
    }

    pub fn flag(&self, key: &str) -> Result<bool, String> {
        Ok(self.count(key, 0)? > 0)
    }
}

fn single<T: Copy>(key: &str, values: &[T], default: T) -> Result<T, String> {
    match *values {
        [] => Ok(default),
        [value] => Ok(value),
        _ => Err(format!("{key} takes one number, with a point for decimals")),
    }
}
