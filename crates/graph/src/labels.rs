//! The names of classes, of which there may be a million.

use std::fmt;
use std::sync::Arc;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A list of strings in one buffer, which its clones share. It is serialized as a list.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Labels(Arc<Packed>);

#[derive(Clone, Default, PartialEq, Eq)]
struct Packed {
    text: String,
    /// Where each label ends in `text`.
    ends: Vec<u32>,
}

impl Labels {
    /// The number of labels.
    pub fn len(&self) -> usize {
        self.0.ends.len()
    }

    /// Whether there are no labels.
    pub fn is_empty(&self) -> bool {
        self.0.ends.is_empty()
    }

    /// The label of class `index`.
    pub fn get(&self, index: usize) -> Option<&str> {
        (index < self.len()).then(|| self.at(index))
    }

    /// Iterates over the labels in the order of their classes.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.len()).map(|index| self.at(index))
    }

    /// Adds the label of the next class.
    pub fn push(&mut self, label: &str) {
        let Packed { text, ends } = Arc::make_mut(&mut self.0);
        text.push_str(label);
        ends.push(text.len().try_into().expect("every source of labels is far below 4 GiB"));
    }

    /// The memory that the labels take on the heap.
    pub fn heap_bytes(&self) -> usize {
        self.0.text.len() + size_of_val(&self.0.ends[..])
    }

    fn at(&self, index: usize) -> &str {
        let Packed { text, ends } = &*self.0;
        let start = index.checked_sub(1).map_or(0, |before| ends[before]);
        &text[start as usize..ends[index] as usize]
    }
}

impl<T: AsRef<str>> FromIterator<T> for Labels {
    fn from_iter<I: IntoIterator<Item = T>>(labels: I) -> Self {
        let mut all = Self::default();
        labels.into_iter().for_each(|label| all.push(label.as_ref()));
        all
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(List)
    }
}

struct List;

impl<'de> Visitor<'de> for List {
    type Value = Labels;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of labels")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Labels, A::Error> {
        let mut labels = Labels::default();
        while let Some(label) = list.next_element::<String>()? {
            if u32::try_from(labels.0.text.len() + label.len()).is_err() {
                return Err(A::Error::custom("the labels take over 4 GiB"));
            }
            labels.push(&label);
        }
        Ok(labels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::splitmix64;

    #[test]
    fn they_are_stored_as_a_list_of_texts() {
        for seed in 0..50 {
            let text = |n| "é猫a".repeat(splitmix64(seed, n) as usize % 5).repeat(1 << (n % 11));
            let plain: Vec<String> = (0..seed).map(text).collect();
            let (labels, mut expected, mut found) = (Labels::from_iter(&plain), vec![], vec![]);
            ciborium::into_writer(&plain, &mut expected).unwrap();
            ciborium::into_writer(&labels, &mut found).unwrap();
            assert_eq!(found, expected);
            let read: Labels = ciborium::from_reader(&expected[..]).unwrap();
            assert!(read.iter().eq(&plain) && read.get(plain.len()).is_none());
        }
    }
}
