//! Inode numbers and the cookies of listings, as one run of one program sees them.
//!
//! The tree's own numbers count the files of all parties and programs, so they would tell a program
//! of files that it has no right to. These depend only on what it has seen and done itself.

use std::collections::HashMap;

use crate::files::{Folder, Id};

/// In the order in which the program comes upon the nodes.
#[derive(Default)]
pub(super) struct Inodes(HashMap<Id, u64>);

/// Counts the entries that the program saw when it first listed a folder, and those it has made since.
/// The default leaves the folder's numbers as they are.
#[derive(Default)]
pub(super) struct Cookies {
    /// The folder's own numbers of the former, rising.
    seen: Vec<u64>,
    /// Its number for the first of the latter.
    first_new: u64,
}

impl Inodes {
    pub fn of(&mut self, id: Id) -> u64 {
        let next = self.0.len() as u64 + 1;
        *self.0.entry(id).or_insert(next)
    }
}

impl Cookies {
    /// `is_listed` tells which names the program may see.
    pub fn new(folder: &Folder, is_listed: impl Fn(&str) -> bool) -> Self {
        let listed = folder.entries(0).filter(|(_, name, _)| is_listed(name));
        Self { seen: listed.map(|entry| entry.0).collect(), first_new: folder.next_number() }
    }

    /// The program's number for the entry that the folder numbers so.
    pub fn position(&self, number: u64) -> u64 {
        self.seen.partition_point(|&seen| seen < number) as u64
            + number.saturating_sub(self.first_new)
    }

    /// The other way round.
    pub fn number(&self, position: u64) -> u64 {
        match position.checked_sub(self.seen.len() as u64) {
            Some(new) => self.first_new.saturating_add(new),
            None => self.seen[position as usize],
        }
    }
}
