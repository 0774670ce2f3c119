//! Files, folders and links, and whose storage they take. No right is checked here.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use cloister_protocol::job::BLOCK;
use cloister_protocol::job::policy::{MAX_PATH_BYTES, Sha256};

use super::Errno;
use super::blocks::{Blocks, Content};

pub struct Tree {
    state: State,
    /// As it was when the transaction began.
    saved: Option<State>,
    blocks: Blocks,
}

#[derive(Clone)]
struct State {
    nodes: Vec<Option<Node>>,
    vacant: Vec<Id>,
    /// What each account has left.
    room: Vec<Room>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account(pub usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    pub blocks: usize,
    /// Each node takes one, and so does each further name of it.
    pub entries: usize,
}

#[derive(Clone)]
pub struct Node {
    pub body: Body,
    /// The times of access, of change to the content, and of change to the node.
    pub times: [u64; 3],
    pub names: u32,
    /// Of descriptors and uploads. A node goes when it has neither names nor holds.
    holds: u32,
    pub account: Account,
    /// No program can change, move or remove it.
    pub is_fixed: bool,
    /// Only a file that a party has put in has one.
    pub digest: Option<Sha256>,
}

#[derive(Clone)]
pub enum Body {
    File(Content),
    Folder(Folder),
    Link(Arc<str>),
}

#[derive(Clone, Default)]
pub struct Folder {
    /// The folder that it is in, and its name there.
    place: Option<(Id, Arc<str>)>,
    entries: BTreeMap<Arc<str>, u64>,
    /// By a number that an entry keeps while others come and go.
    order: BTreeMap<u64, (Arc<str>, Id)>,
    issued: u64,
}

impl Account {
    /// The policy's own folders, and the programs' records.
    pub const SYSTEM: Self = Self(0);
}

impl Body {
    pub fn file() -> Self {
        Self::File(Content::default())
    }

    pub fn folder() -> Self {
        Self::Folder(Folder::default())
    }
}

impl Node {
    pub fn is_folder(&self) -> bool {
        matches!(self.body, Body::Folder(_))
    }

    pub fn len(&self) -> u64 {
        match &self.body {
            Body::File(content) => content.len(),
            Body::Link(target) => target.len() as u64,
            Body::Folder(_) => 0,
        }
    }
}

impl Folder {
    pub fn get(&self, name: &str) -> Option<Id> {
        Some(self.order[self.entries.get(name)?].1)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn parent(&self) -> Option<Id> {
        self.place.as_ref().map(|(parent, _)| *parent)
    }

    /// The number that the next entry will get.
    pub fn next_number(&self) -> u64 {
        self.issued
    }

    /// Each with its number, from `first` on.
    pub fn entries(&self, first: u64) -> impl Iterator<Item = (u64, &str, Id)> {
        self.order.range(first..).map(|(&number, (name, id))| (number, &**name, *id))
    }
}

impl std::ops::Index<Id> for Tree {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        self.state.nodes[id.0].as_ref().expect("it has a name or a hold")
    }
}

impl std::ops::IndexMut<Id> for Tree {
    fn index_mut(&mut self, id: Id) -> &mut Node {
        self.state.nodes[id.0].as_mut().expect("it has a name or a hold")
    }
}

impl Tree {
    pub const ROOT: Id = Id(0);

    /// With that room for each account.
    pub fn new(room: Vec<Room>) -> io::Result<Self> {
        let blocks = Blocks::new(room.iter().map(|room| room.blocks).sum())?;
        let state = State { nodes: Vec::new(), vacant: Vec::new(), room };
        let mut tree = Self { state, saved: None, blocks };
        let root = tree.make(Body::folder(), Account::SYSTEM)?;
        (tree[root].names, tree[root].is_fixed) = (1, true);
        Ok(tree)
    }

    pub fn folder(&self, id: Id) -> Result<&Folder, Errno> {
        if let Body::Folder(folder) = &self[id].body { Ok(folder) } else { Err(Errno::NotFolder) }
    }

    /// Follows no link.
    pub fn find(&self, path: &str) -> Option<Id> {
        path.split('/').skip(1).try_fold(Self::ROOT, |id, name| self.folder(id).ok()?.get(name))
    }

    /// Of a folder.
    pub fn path(&self, mut id: Id) -> Result<String, Errno> {
        let mut path = String::new();
        while id != Self::ROOT {
            let (parent, name) = self.folder(id)?.place.as_ref().ok_or(Errno::Absent)?;
            (path, id) = (format!("/{name}{path}"), *parent);
            if path.len() > MAX_PATH_BYTES {
                return Err(Errno::NameTooLong);
            }
        }
        Ok(path)
    }

    /// A node without a name, which the caller holds.
    pub fn make(&mut self, body: Body, account: Account) -> Result<Id, Errno> {
        self.charge_entry(account)?;
        let State { nodes, vacant, .. } = &mut self.state;
        let id = vacant.pop().unwrap_or_else(|| {
            nodes.push(None);
            Id(nodes.len() - 1)
        });
        let (times, digest) = ([0; 3], None);
        nodes[id.0] =
            Some(Node { body, times, names: 0, holds: 1, account, is_fixed: false, digest });
        Ok(id)
    }

    /// A node under a name that `folder` does not have yet.
    pub fn create(
        &mut self,
        folder: Id,
        name: &str,
        body: Body,
        account: Account,
    ) -> Result<Id, Errno> {
        let id = self.make(body, account)?;
        let linked = self.link(folder, name, id);
        self.release(id);
        linked.map(|()| id)
    }

    /// Gives `id` a name that `folder` does not have yet.
    pub fn link(&mut self, folder: Id, name: &str, id: Id) -> Result<(), Errno> {
        if self[id].names > 0 {
            self.charge_entry(self[id].account)?;
        }
        let name = Arc::<str>::from(name);
        self[id].names += 1;
        if let Body::Folder(inner) = &mut self[id].body {
            inner.place = Some((folder, name.clone()));
        }
        let Body::Folder(folder) = &mut self[folder].body else { unreachable!("it was looked in") };
        folder.entries.insert(name.clone(), folder.issued);
        folder.order.insert(folder.issued, (name, id));
        folder.issued += 1;
        Ok(())
    }

    pub fn unlink(&mut self, folder: Id, name: &str) {
        let Body::Folder(folder) = &mut self[folder].body else { return };
        let Some((_, id)) =
            folder.entries.remove(name).and_then(|number| folder.order.remove(&number))
        else {
            return;
        };
        let node = &mut self[id];
        node.names -= 1;
        if let Body::Folder(inner) = &mut node.body {
            inner.place = None;
        }
        let (account, has_more) = (node.account, node.names > 0);
        self.state.room[account.0].entries += usize::from(has_more);
        self.collect(id);
    }

    pub fn hold(&mut self, id: Id) {
        self[id].holds += 1;
    }

    pub fn release(&mut self, id: Id) {
        self[id].holds -= 1;
        self.collect(id);
    }

    pub fn read(&self, id: Id, offset: u64, out: &mut [u8]) -> Result<usize, Errno> {
        let Body::File(content) = &self[id].body else { return Err(Errno::IsFolder) };
        Ok(self.blocks.read(content, offset, out))
    }

    /// All of `bytes` or none.
    pub fn write(&mut self, id: Id, offset: u64, bytes: &[u8]) -> Result<(), Errno> {
        if bytes.is_empty() {
            return Ok(());
        }
        let end = offset.checked_add(bytes.len() as u64).ok_or(Errno::NoSpace)?;
        self.change(id, end.max(self[id].len()), (offset, bytes))
    }

    pub fn resize(&mut self, id: Id, len: u64) -> Result<(), Errno> {
        self.change(id, len, (len, &[]))
    }

    /// Until the transaction ends, what it overwrites or removes still takes the programs' storage.
    pub fn begin(&mut self) {
        self.saved = Some(self.state.clone());
        self.blocks.begin();
    }

    pub fn commit(&mut self) {
        self.saved = None;
        self.blocks.commit();
    }

    pub fn roll_back(&mut self) {
        if let Some(saved) = self.saved.take() {
            self.state = saved;
            self.blocks.roll_back();
        }
    }

    #[cfg(test)]
    pub fn room(&self, account: Account) -> Room {
        self.state.room[account.0]
    }

    fn change(&mut self, id: Id, len: u64, (offset, bytes): (u64, &[u8])) -> Result<(), Errno> {
        let State { nodes, room, .. } = &mut self.state;
        let Some(Node { body: Body::File(content), account, .. }) = &mut nodes[id.0] else {
            return Err(Errno::IsFolder);
        };
        let had = room[account.0].blocks + content.span();
        let left = had.checked_sub(len.div_ceil(BLOCK as u64) as usize).ok_or(Errno::NoSpace)?;
        if *account != Account::SYSTEM {
            // Cutting a file short changes its new last block, and retains those after it.
            let cut = (len < content.len()).then(|| content.span() * BLOCK - len as usize);
            let displaced = self.blocks.displaced(content, offset, cut.unwrap_or(bytes.len()));
            if left < self.blocks.retained() + displaced {
                return Err(Errno::NoSpace);
            }
        }
        room[account.0].blocks = left;
        self.blocks.resize(content, len);
        self.blocks.write(content, offset, bytes);
        Ok(())
    }

    fn charge_entry(&mut self, account: Account) -> Result<(), Errno> {
        let entries = &mut self.state.room[account.0].entries;
        *entries = entries.checked_sub(1).ok_or(Errno::NoSpace)?;
        Ok(())
    }

    fn collect(&mut self, id: Id) {
        let State { nodes, vacant, room } = &mut self.state;
        let Some(node) = nodes[id.0].take_if(|node| node.names + node.holds == 0) else { return };
        vacant.push(id);
        room[node.account.0].entries += 1;
        if let Body::File(mut content) = node.body {
            room[node.account.0].blocks += content.span();
            self.blocks.resize(&mut content, 0);
        }
    }
}
