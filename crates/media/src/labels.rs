//! The names of a model's classes, and what its config says of their scores.

use std::fmt;
use std::path::Path;

use cloister_graph::{Labels, ProblemType};
use cloister_text::is_padding;
use serde::de::{Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Error;

const MAX_BYTES: usize = 8 << 20;
/// The keys under which a config may list its labels, in order of preference.
const KEYS: [&str; 3] = ["id2label", "label_names", "labels"];

/// The content of a file of labels.
#[derive(Default)]
pub struct LabelsFile {
    /// The name of each class, by its index.
    pub labels: Labels,
    /// The task, if the file is a config that states or implies it.
    pub problem_type: Option<ProblemType>,
}

/// Reads one label on each line, a JSON list, a JSON map from numbers to labels, or the
/// `config.json` of a Hugging Face or timm model.
pub fn read_classes(path: &Path) -> Result<LabelsFile, Error> {
    let text = cloister_text::read_text(path, MAX_BYTES, "a file of labels")?;
    let named_json =
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let start = text.trim_start();
    let classes = match serde_json::from_str::<IgnoredAny>(&text) {
        Ok(_) if start.starts_with(['{', '[']) => {
            serde_json::from_str(&text).map_err(|error| error.to_string())
        }
        Err(error) if named_json || start.starts_with('{') => {
            Err(format!("it is not valid JSON: {error}"))
        }
        _ => Ok(LabelsFile { labels: from_lines(&text), problem_type: None }),
    };
    match classes {
        Ok(LabelsFile { labels, problem_type: None }) if labels.is_empty() => Err(Error::invalid(
            path,
            "it has no labels; give them one on each line, as a JSON list, or as \"id2label\"",
        )),
        other => other.map_err(|problem| Error::invalid(path, problem)),
    }
}

/// Reads only the names, as [`read_classes`] does. Fails if there are none.
pub fn read(path: &Path) -> Result<Vec<String>, Error> {
    let names = Vec::from_iter(read_classes(path)?.labels.iter().map(String::from));
    if names.is_empty() { Err(Error::invalid(path, "it has no labels")) } else { Ok(names) }
}

/// Blank lines and comments are skipped. Sealing checks the count against the model.
fn from_lines(text: &str) -> Labels {
    let lines = text.split(['\n', '\r']).map(|line| line.trim_matches(is_padding));
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect()
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a label is not text")]
enum Label {
    Name(String),
    /// Keras lists each class as its WordNet ID and then its name.
    Names(Vec<String>),
}

impl Label {
    fn name(&self) -> &str {
        match self {
            Self::Name(name) => name,
            Self::Names(names) => names.last().map_or("", String::as_str),
        }
    }
}

/// Packs labels as they are parsed: a tree of JSON values would take ten times their size.
impl<'de> Deserialize<'de> for LabelsFile {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for LabelsFile {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of labels, or a map from numbers to labels")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(label) = list.next_element::<Label>()? {
            self.labels.push(label.name());
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let (mut numbers, mut nested) = (Vec::new(), KEYS.map(|_| None::<Self>));
        let mut architectures = None::<Vec<String>>;
        while let Some(key) = map.next_key::<String>()? {
            match (key.parse::<u32>(), KEYS.iter().position(|known| *known == key)) {
                (Ok(class), _) => {
                    numbers.push((class, self.labels.len() as u32));
                    self.labels.push(map.next_value::<Label>()?.name());
                }
                (_, Some(rank)) => nested[rank] = map.next_value()?,
                _ if key == "problem_type" => self.problem_type = map.next_value()?,
                _ if key == "architectures" => architectures = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        if let Some(nested) = nested.into_iter().flatten().next() {
            self.labels = nested.labels;
        } else {
            self.labels = in_order(self.labels, numbers).map_err(A::Error::custom)?;
        }
        // Without a `problem_type`, Transformers trains such a head with cross-entropy, unless it
        // has a single output.
        let is_classifier =
            architectures.iter().flatten().any(|name| name.ends_with("Classification"));
        let usual = (is_classifier && self.labels.len() > 1)
            .then_some(ProblemType::SingleLabelClassification);
        Ok(Self { problem_type: self.problem_type.or(usual), ..self })
    }
}

/// `numbers` has each label's class, and its position in `labels`.
fn in_order(labels: Labels, mut numbers: Vec<(u32, u32)>) -> Result<Labels, String> {
    numbers.sort_unstable();
    if let Some((_, class)) = numbers.iter().zip(0..).find(|((own, _), class)| own != class) {
        return Err(format!("class {class} has no label, or the one before it has two"));
    }
    if numbers.iter().all(|(class, position)| class == position) {
        return Ok(labels);
    }
    Ok(numbers.iter().filter_map(|&(_, position)| labels.get(position as usize)).collect())
}
